//! Convolutions and their gradients, through cuDNN's graph API. The context must be current.

mod band;
mod graph;
mod plan;
#[cfg(test)]
mod tests;

use std::{num::NonZero, ops::Range, sync::Arc};

use ebbtide_device::{
    Array, CudaCall, DType, Error, Result,
    kernels::{CONV_WORKSPACE, ConvDataGrad, ConvForward, ConvSettings, ConvWeightGrad},
};
use foldhash::fast::RandomState;
use lru::LruCache;

use crate::{
    alignment,
    cudnn::{CudnnResult, Descriptor, Handle, Pointer, Target, variant_pack},
    graphs::{self, Graphs},
    kernels::epilogue,
    libraries,
    stream::Stream,
};
use band::Band;
use graph::{Direction, Problem};
use plan::Choice;

/// A detector's step has some hundred problems for each size of image.
const MAX_PLANS: NonZero<usize> = NonZero::new(4096).unwrap();
/// Enough for its step on a small batch.
const MAX_GRAPHS: NonZero<usize> = NonZero::new(128).unwrap();
/// What tensor cores need. No engine gains from more.
const ALIGNMENT: usize = 16;

pub(crate) struct Convolutions {
    /// With the addresses of the tensors and the workspace.
    graphs: Graphs<(Problem, [u64; 6])>,
    choices: LruCache<Problem, Choice, RandomState>,
    // After the plans that were made with it.
    handle: Handle,
    stream: Arc<Stream>,
}

/// A convolution with its arrays. A gradient goes by the name of its tensor.
#[derive(Clone, Copy)]
struct Job {
    direction: Direction,
    settings: ConvSettings,
    padding: [[usize; 2]; 3],
    x: Array,
    w: Array,
    y: Array,
    bias: Option<Array>,
    residual: Option<Array>,
    /// How much of the workspace, from its start, is left to cuDNN.
    workspace_bytes: usize,
}

impl Convolutions {
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        libraries::cudnn()?;
        Ok(Self {
            graphs: Graphs::new(stream, MAX_GRAPHS)?,
            choices: LruCache::with_hasher(MAX_PLANS, RandomState::default()),
            handle: Handle::new(stream)?,
            stream: stream.clone(),
        })
    }

    pub fn forget_graphs(&mut self) {
        self.graphs.clear();
    }

    pub fn forward(&mut self, kernel: &ConvForward, call: &CudaCall<'_>) -> Result<()> {
        let mut job = Job::new(Direction::Forward, kernel.settings, [call.inputs[0], call.inputs[1], call.outputs[0]]);
        job.bias = kernel.bias.then(|| call.inputs[2]);
        job.residual = kernel.residual.then(|| call.inputs[2 + usize::from(kernel.bias)]);
        let Some(halved) = job.residual.take_if(|residual| residual.shape != job.y.shape) else {
            return self.run_forward(job, kernel.relu, call);
        };
        self.run_forward(job, false, call)?;
        epilogue::add_upsampled_then_relu(job.y, halved, kernel.relu, call)
    }

    fn run_forward(&mut self, mut job: Job, relu: bool, call: &CudaCall<'_>) -> Result<()> {
        let residual = job.residual.is_some();
        if job.is_empty() {
            epilogue::fill_with_zeros(&job.y, call)?;
            return job.finish_unfused(relu, call);
        }
        if job.bias.is_none() && (residual || relu) {
            let mut zeros = job.y;
            (zeros.shape, zeros.strides) = ([job.y.shape[1]].into(), [1].into());
            job.bias = job.take_from_workspace(zeros, call);
            job.bias.iter().try_for_each(|zeros| epilogue::fill_with_zeros(zeros, call))?;
        }
        if job.bias.is_none() {
            return self.run_unfused(&job, relu, call);
        }
        self.run(&Job { direction: Direction::Fused { residual, relu }, ..job }, call)
    }

    pub fn data_grad(&mut self, kernel: &ConvDataGrad, call: &CudaCall<'_>) -> Result<()> {
        let direction = Direction::DataGrad { accumulate: kernel.accumulate };
        let job = Job::new(direction, kernel.settings, [call.outputs[0], call.inputs[1], call.inputs[0]]);
        match job.is_empty() {
            true if kernel.accumulate => Ok(()),
            true => epilogue::fill_with_zeros(&job.x, call),
            false => self.run(&job, call),
        }
    }

    pub fn weight_grad(&mut self, kernel: &ConvWeightGrad, call: &CudaCall<'_>) -> Result<()> {
        let direction = Direction::WeightGrad { accumulate: false };
        let job = Job::new(direction, kernel.settings, [call.inputs[1], call.outputs[0], call.inputs[0]]);
        if job.is_empty() { epilogue::fill_with_zeros(&job.w, call) } else { self.run(&job, call) }
    }

    fn run(&mut self, job: &Job, call: &CudaCall<'_>) -> Result<()> {
        let problem = job.problem();
        let failed = |cause: &dyn std::fmt::Display| {
            let version = libraries::cudnn().unwrap_or_default();
            Error::Driver(format!("cuDNN {version} cannot run {problem:?}: {cause}"))
        };
        let execute = |plan: &Descriptor| {
            // SAFETY: the plan is for this job's shapes, dtype and alignment, and fits its workspace.
            unsafe { self.handle.execute(plan, &job.addresses(call)?) }
        };
        let (mut known, is_full) = (true, self.choices.len() == MAX_PLANS.get());
        let choice = self.choices.try_get_or_insert(problem, || {
            known = false;
            if is_full {
                self.graphs.clear();
            }
            plan::choose(&problem, Target::Card(&self.handle), execute)
        });
        match (choice.map_err(|failure| failed(&failure))?, job.direction) {
            (Choice::Run(plan), _) if known => {
                let enqueue = |stream: &Stream| {
                    self.handle.on_stream(stream, &self.stream, || execute(&plan.descriptor)).map_err(|it| failed(&it))
                };
                if job.is_short() {
                    self.graphs.run((problem, job.places(call)), enqueue)
                } else {
                    enqueue(&self.stream)
                }
            }
            (Choice::Run(_), _) => Ok(()),
            (&Choice::Split(images), _) => self.run_in_pieces(*job, images, call),
            (&Choice::Bands(rows), _) => self.run_in_bands(*job, rows, call),
            (Choice::Nothing(_), Direction::Fused { relu, .. }) => self.run_unfused(job, relu, call),
            (Choice::Nothing(reasons), _) => Err(failed(&format_args!("no engine fits ({reasons})"))),
        }
    }

    fn run_unfused(&mut self, job: &Job, relu: bool, call: &CudaCall<'_>) -> Result<()> {
        self.run(&Job { direction: Direction::Forward, bias: None, residual: None, ..*job }, call)?;
        job.finish_unfused(relu, call)
    }

    fn run_in_pieces(&mut self, job: Job, max_images: usize, call: &CudaCall<'_>) -> Result<()> {
        let keeps_alignment = ALIGNMENT / alignment([&job.x, &job.y].map(|map| image_bytes(map) as u64), ALIGNMENT);
        let images = max_images - if max_images > keeps_alignment { max_images % keeps_alignment } else { 0 };
        let batch = job.x.shape[0];
        let pieces = (0..batch).step_by(images).map(|first| job.piece(first, images.min(batch - first)));
        self.run_parts(job, pieces, call)
    }

    fn run_in_bands(&mut self, mut job: Job, rows: usize, call: &CudaCall<'_>) -> Result<()> {
        // Bands share rows of `x`, so each adds to its gradient.
        if job.direction == (Direction::DataGrad { accumulate: false }) {
            epilogue::fill_with_zeros(&job.x, call)?;
            job.direction = Direction::DataGrad { accumulate: true };
        }
        self.run_parts(job, job.problem().bands(rows).map(|band| job.band(band)), call)
    }

    fn run_parts(&mut self, mut whole: Job, parts: impl Iterator<Item = Job>, call: &CudaCall<'_>) -> Result<()> {
        // Parts of a weight gradient add up. In 16 bits each sum would be rounded, so they are gathered in f32.
        let mut sum = None;
        if whole.direction == (Direction::WeightGrad { accumulate: false }) && whole.w.dtype != DType::F32 {
            let mut wide = whole.w;
            wide.dtype = DType::F32;
            sum = whole.take_from_workspace(wide, call);
        }
        for (index, mut part) in parts.enumerate() {
            part.workspace_bytes = whole.workspace_bytes;
            if let Direction::WeightGrad { accumulate } = &mut part.direction {
                *accumulate |= index > 0 && sum.is_none();
            }
            self.run(&part, call)?;
            match &sum {
                Some(sum) if index == 0 => epilogue::copy(whole.w, sum, call)?,
                Some(sum) => epilogue::add_then_relu(sum, &[whole.w], false, call)?,
                None => {}
            }
        }
        sum.map_or(Ok(()), |sum| epilogue::copy(sum, &whole.w, call))
    }
}

fn image_bytes(map: &Array) -> usize {
    map.shape[1..].iter().product::<usize>() * map.dtype.size()
}

impl Job {
    fn new(direction: Direction, settings: ConvSettings, [x, w, y]: [Array; 3]) -> Self {
        let padding = settings.padding.map(|both| [both; 2]);
        Self { direction, settings, padding, x, w, y, bias: None, residual: None, workspace_bytes: CONV_WORKSPACE }
    }

    fn is_empty(&self) -> bool {
        [&self.x, &self.w, &self.y].iter().any(|array| array.count() == 0)
    }

    /// Each array's name in the graph, and its address.
    fn tensors(&self) -> impl Iterator<Item = (i64, u64)> {
        let always = [(graph::X, &self.x), (graph::W, &self.w), (graph::Y, &self.y)];
        let optional = [(graph::BIAS, &self.bias), (graph::RESIDUAL, &self.residual)];
        let present = optional.into_iter().filter_map(|(name, array)| Some((name, array.as_ref()?)));
        always.into_iter().chain(present).map(|(name, array)| (name, array.address))
    }

    fn problem(&self) -> Problem {
        Problem {
            direction: self.direction,
            settings: self.settings,
            padding: self.padding,
            dtype: self.x.dtype,
            x: self.x.shape.as_volume(),
            w: self.w.shape.as_volume(),
            y: self.y.shape.as_volume(),
            alignment: alignment(self.tensors().map(|(_, address)| address), ALIGNMENT),
            workspace_bytes: self.workspace_bytes,
        }
    }

    fn is_short(&self) -> bool {
        let operations = 2 * self.y.count() * self.w.shape[1..].iter().product::<usize>();
        graphs::is_short(operations, [&self.x, &self.w, &self.y])
    }

    fn places(&self, call: &CudaCall<'_>) -> [u64; 6] {
        let [bias, residual] = [self.bias, self.residual].map(|array| array.map_or(0, |array| array.address));
        [self.x.address, self.w.address, self.y.address, bias, residual, call.workspace]
    }

    fn addresses(&self, call: &CudaCall<'_>) -> CudnnResult<Descriptor> {
        let (names, pointers): (Vec<_>, Vec<_>) = self.tensors().map(|(name, at)| (name, Pointer(at))).unzip();
        variant_pack(&names, &pointers, Pointer(call.workspace))
    }

    /// The same job on `images` images from `first`.
    fn piece(&self, first: usize, images: usize) -> Self {
        let cut = |mut map: Array| {
            map.address += (first * image_bytes(&map)) as u64;
            map.shape[0] = images;
            map
        };
        Self { x: cut(self.x), y: cut(self.y), residual: self.residual.map(cut), ..*self }
    }

    /// The same job on a band of its one image.
    fn band(&self, Band { side, y_rows, x_rows, padding: ends }: Band) -> Self {
        let axis = self.x.shape.len() + side - 3;
        let cut = |mut map: Array, rows: &Range<usize>| {
            map.address += (rows.start * image_bytes(&map) / map.shape[axis]) as u64;
            map.shape[axis] = rows.len();
            map
        };
        let (residual, mut padding) = (self.residual.map(|residual| cut(residual, &y_rows)), self.padding);
        padding[side] = ends;
        Self { x: cut(self.x, &x_rows), y: cut(self.y, &y_rows), residual, padding, ..*self }
    }

    /// Places a dense array at the end of the workspace, unless that would leave cuDNN too little.
    fn take_from_workspace(&mut self, mut array: Array, call: &CudaCall<'_>) -> Option<Array> {
        let bytes = (array.count() * array.dtype.size()).next_multiple_of(256);
        (bytes <= self.workspace_bytes / 4).then(|| {
            self.workspace_bytes -= bytes;
            array.address = call.workspace + self.workspace_bytes as u64;
            array
        })
    }

    fn finish_unfused(&self, relu: bool, call: &CudaCall<'_>) -> Result<()> {
        let bias = self.bias.map(|bias| epilogue::spread(bias, &self.y, 1));
        let terms: Vec<_> = self.residual.into_iter().chain(bias).collect();
        epilogue::add_then_relu(&self.y, &terms, relu, call)
    }
}
