//! The model's layers by their names, with each norm folded into the convolution before it.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use ebbtide_device::{DType, Error, Result};
use ebbtide_nn::Module;

use super::{
    graph::Attribute::{Int, Ints},
    value::Value,
};
use crate::ops::weights::EPS;

#[derive(Clone)]
struct Array {
    shape: Vec<usize>,
    values: Vec<f32>,
}

pub struct Layers {
    parameters: BTreeMap<String, Array>,
    unused: RefCell<BTreeSet<String>>,
}

impl Layers {
    /// Copies the parameters to the host.
    pub fn of(model: &dyn Module) -> Result<Self> {
        let mut parameters = BTreeMap::new();
        for (name, parameter) in model.parameters() {
            let tensor = parameter.tensor().detach().cast(DType::F32);
            let array = Array { shape: tensor.shape().to_vec(), values: tensor.to_vec()? };
            let least = if name.ends_with("running_var") { 0.0 } else { f32::MIN };
            if let Some(value) = array.values.iter().find(|value| !(least..=f32::MAX).contains(value)) {
                let cause = "the model's training diverged, or its weights are damaged";
                return Err(Error::invalid(format!("`{name}` holds {value}: {cause}")));
            }
            parameters.insert(name, array);
        }
        Ok(Self { unused: RefCell::new(parameters.keys().cloned().collect()), parameters })
    }

    /// A graph that leaves out a parameter computes something else than the model does.
    pub fn check_all_used(self) -> Result<()> {
        self.unused.into_inner().first().map_or(Ok(()), |name| {
            Err(Error::invalid(format!(
                "`{name}` has no place in the ONNX graph: merge any adapters with `lora::merge`"
            )))
        })
    }

    pub fn has(&self, layer: &str) -> bool {
        self.parameters.contains_key(&format!("{layer}.weight"))
    }

    /// `list.0`, `list.1` and so on, for as long as they have a layer `first`.
    pub fn numbered(&self, list: &str, first: &str) -> Vec<String> {
        (0..).map(|index| format!("{list}.{index}")).take_while(|item| self.has(&format!("{item}.{first}"))).collect()
    }

    /// That of a layer's weight.
    pub fn shape(&self, layer: &str) -> &[usize] {
        &self.parameters[&format!("{layer}.weight")].shape
    }

    /// Whether a convolution filters each channel alone.
    pub fn is_depthwise(&self, conv: &str) -> bool {
        self.shape(conv)[1] == 1
    }

    /// A convolution that pads by half its window, with the norm of this name if the model has it.
    pub fn normed_conv<'g>(&self, x: Value<'g>, conv: &str, norm: &str, stride: i64) -> Value<'g> {
        let (shape, mut arrays) = (self.shape(conv), self.weight_and_bias(conv));
        if self.has(norm) {
            self.fold(norm, &mut arrays);
        }
        let (window, groups) = (shape[2] as i64, if self.is_depthwise(conv) { shape[0] } else { 1 });
        let attributes = [
            ("kernel_shape", Ints(&[window; 2])),
            ("pads", Ints(&[window / 2; 4])),
            ("strides", Ints(&[stride; 2])),
            ("group", Int(groups as i64)),
        ];
        x.op("Conv", &store(x, conv, arrays), &attributes)
    }

    pub fn conv<'g>(&self, x: Value<'g>, conv: &str) -> Value<'g> {
        self.normed_conv(x, conv, "", 1)
    }

    /// torchvision's `Conv2dNormActivation` up to its activation: the convolution `unit.0`, and any norm `unit.1`.
    pub fn unit<'g>(&self, x: Value<'g>, unit: &str, stride: i64) -> Value<'g> {
        self.normed_conv(x, &format!("{unit}.0"), &format!("{unit}.1"), stride)
    }

    /// The units of a list, each with a ReLU.
    pub fn units<'g>(&self, x: Value<'g>, list: &str) -> Value<'g> {
        self.numbered(list, "0").iter().fold(x, |x, unit| self.unit(x, unit, 1).relu())
    }

    pub fn linear<'g>(&self, x: Value<'g>, layer: &str) -> Value<'g> {
        x.op("Gemm", &self.constants(x, layer), &[("transB", Int(1))])
    }

    /// A layer's weight and bias, in the graph of `x`.
    pub fn constants<'g>(&self, x: Value<'g>, layer: &str) -> [Value<'g>; 2] {
        store(x, layer, self.weight_and_bias(layer))
    }

    /// Without a bias, it gives zeros.
    fn weight_and_bias(&self, layer: &str) -> [Array; 2] {
        let (weight, outputs) = (self.read(layer, "weight").expect("the model has this layer"), self.shape(layer)[0]);
        let zeros = || Array { shape: vec![outputs], values: vec![0.0; outputs] };
        [weight.clone(), self.read(layer, "bias").cloned().unwrap_or_else(zeros)]
    }

    fn fold(&self, norm: &str, [weight, bias]: &mut [Array; 2]) {
        let [gain, shift, mean, variance] = ["weight", "bias", "running_mean", "running_var"]
            .map(|field| &self.read(norm, field).expect("a batch norm has these four").values);
        let filters = weight.values.chunks_mut(weight.shape[1..].iter().product());
        for (channel, (filter, bias)) in filters.zip(&mut bias.values).enumerate() {
            let scale = gain[channel] / (variance[channel] + EPS).sqrt();
            filter.iter_mut().for_each(|value| *value *= scale);
            *bias = (*bias - mean[channel]) * scale + shift[channel];
        }
    }

    fn read(&self, layer: &str, field: &str) -> Option<&Array> {
        let name = format!("{layer}.{field}");
        self.unused.borrow_mut().remove(&name);
        self.parameters.get(&name)
    }
}

fn store<'g>(x: Value<'g>, layer: &str, [weight, bias]: [Array; 2]) -> [Value<'g>; 2] {
    [("weight", weight), ("bias", bias)]
        .map(|(field, Array { shape, values })| x.graph.weight(&format!("{layer}.{field}"), &shape, &values))
}
