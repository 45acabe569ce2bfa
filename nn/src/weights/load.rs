use std::collections::{BTreeMap, HashSet};

use bytemuck::{pod_collect_to_vec, try_cast_slice};
use ebbtide_autograd::{Param, Tensor};
use ebbtide_device::{DType, Element, Error, Result, bf16, f16};
use safetensors::Dtype;

use super::{Weights, contents::StoredTensor, expect_distinct_names, open::to_floats};
use crate::Module;

/// The most problems of one kind that a message lists.
const MAX_LISTED: usize = 8;

impl Weights {
    /// Sets every parameter of `module`, from a file that holds exactly those. The error lists the tensors that are
    /// missing, unexpected or misshapen.
    ///
    /// Floats may be `f64`, `f32`, `f16` or `bf16`. A tied parameter needs only one of its names, and the
    /// `num_batches_tracked` of PyTorch's batch norm is ignored.
    ///
    /// It replaces one tensor at a time, so it needs room for the largest, and for no second model. The checksums and
    /// that room are tried first, so after an error the module is as it was. Only a disk or a device that fails
    /// midway, or another thread that takes the room, leaves it partly loaded.
    pub fn load_into(&self, module: &dyn Module) -> Result<()> {
        let parameters = module.parameters();
        let known: HashSet<_> = parameters.iter().map(|(name, _)| name.as_str()).collect();
        let is_batch_counter = |name: &str| {
            name.strip_suffix("num_batches_tracked").is_some_and(|norm| known.contains(&*format!("{norm}running_mean")))
        };
        let mut problems = Problems::default();
        for name in self.names().filter(|name| !known.contains(name) && !is_batch_counter(name)) {
            problems.add("unexpected", name.into());
        }
        self.load(&parameters, problems)
    }

    /// Like [`load_into`](Self::load_into), but the file may hold more, such as a classifier that a backbone lacks.
    pub fn load_part_into(&self, module: &dyn Module) -> Result<()> {
        self.load(&module.parameters(), Problems::default())
    }

    fn load(&self, parameters: &[(String, Param)], mut problems: Problems) -> Result<()> {
        expect_distinct_names(parameters, &self.path)?;
        let sources = self.find_sources(parameters, &mut problems)?;
        if let Some(problems) = problems.describe() {
            return Err(Error::file(&self.path, format!("it does not fit the module.{problems}")));
        }
        for (param, source) in sources.values() {
            if source.has_checksum {
                self.data(source)?;
            }
            // A value that something else still holds would not give its room back.
            param.lock().make_exclusive()?;
        }
        for (param, _) in sources.values() {
            let like = param.tensor();
            Tensor::zeros(like.shape(), like.dtype(), like.device()).to_layout(like.layout().packed()).check()?;
        }
        sources.into_values().try_for_each(|(param, source)| {
            let bytes = self.data(source).map_err(|error| match error {
                Error::File { path, cause, .. } => Error::file(path, format!("{cause}. The module is partly loaded")),
                other => other,
            })?;
            let value = upload(&bytes, source.dtype, &param.tensor());
            value.check().and_then(|()| param.set(value))
        })
    }

    /// Each parameter with its tensor in the file, by `Param::id`.
    fn find_sources<'a>(
        &'a self,
        parameters: &'a [(String, Param)],
        problems: &mut Problems,
    ) -> Result<BTreeMap<u64, (&'a Param, &'a StoredTensor)>> {
        let mut sources = BTreeMap::new();
        for (name, param) in parameters {
            let mut named = self.named(name);
            let Some(source) = named.next() else { continue };
            let (shape, dtype) = (param.tensor().shape(), param.tensor().dtype());
            let (_, earlier) = *sources.entry(param.id()).or_insert((param, source));
            if named.next().is_some() {
                problems.add("renamed to the same name", name.clone());
            } else if source.shape != shape[..] {
                problems.add("misshapen", format!("{name} ({:?} in the file, {shape:?} in the module)", source.shape));
            } else if !converts(source.dtype, dtype) {
                problems
                    .add("of another type", format!("{name} ({} in the file, {dtype} in the module)", source.dtype));
            } else if !std::ptr::eq(earlier, source)
                && (earlier.shape != source.shape || self.data(earlier)? != self.data(source)?)
            {
                problems.add("tied in the module but different in the file", name.clone());
            }
        }
        for (name, _) in parameters.iter().filter(|(_, param)| !sources.contains_key(&param.id())) {
            problems.add("missing", name.clone());
        }
        Ok(sources)
    }
}

/// The values in the dtype and layout of `like`, so that setting them allocates nothing. The host converts them, so
/// that the device never holds a wider copy.
fn upload(bytes: &[u8], stored: Dtype, like: &Tensor) -> Tensor {
    fn from_bytes<T: Element>(bytes: &[u8], like: &Tensor) -> Tensor {
        match try_cast_slice::<_, T>(bytes) {
            Ok(values) => from_values(values, like),
            Err(_) => from_values(&pod_collect_to_vec::<_, T>(bytes), like),
        }
    }
    fn from_values<T: Element>(values: &[T], like: &Tensor) -> Tensor {
        Tensor::from_slice(values, like.shape(), like.device()).to_layout(like.layout().packed())
    }
    let floats = || to_floats(stored, bytes).expect("only floats convert");
    match (stored, like.dtype()) {
        (Dtype::F32, DType::F32) => from_bytes::<f32>(bytes, like),
        (Dtype::BF16, DType::BF16) => from_bytes::<bf16>(bytes, like),
        (Dtype::F16, DType::F16) => from_bytes::<f16>(bytes, like),
        (Dtype::I32, DType::I32) => from_bytes::<i32>(bytes, like),
        (Dtype::U8, DType::U8) => from_values(bytes, like),
        (_, DType::BF16) => from_values(&Vec::from_iter(floats().into_iter().map(bf16::from_f32)), like),
        (_, DType::F16) => from_values(&Vec::from_iter(floats().into_iter().map(f16::from_f32)), like),
        _ => from_values(&floats(), like),
    }
}

fn converts(from: Dtype, to: DType) -> bool {
    match from {
        Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::BF16 => to.is_float(),
        _ => matches!((from, to), (Dtype::I32, DType::I32) | (Dtype::U8, DType::U8)),
    }
}

/// The tensors that do not fit, by what is wrong with them.
#[derive(Default)]
struct Problems(BTreeMap<&'static str, Vec<String>>);

impl Problems {
    fn add(&mut self, kind: &'static str, tensor: String) {
        self.0.entry(kind).or_default().push(tensor);
    }

    /// A line for each kind.
    fn describe(&self) -> Option<String> {
        let line = |(kind, tensors): (_, &Vec<String>)| {
            let (listed, rest) = tensors.split_at(tensors.len().min(MAX_LISTED));
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            format!("\n  {kind}: {}{more}", listed.join(", "))
        };
        (!self.0.is_empty()).then(|| self.0.iter().map(line).collect())
    }
}
