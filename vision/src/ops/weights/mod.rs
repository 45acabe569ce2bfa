//! Weights in the form that kernels read. One launch makes many, and one takes their gradients back.

mod cast;

use cast::{CastWeights, UncastGradients};
use ebbtide_autograd::{Call, Param, Saved, Slots, TapeEntry, Tensor};
use ebbtide_device::{DType, Layout, Shape};
use ebbtide_nn::{BatchNorm2d, Conv2d};

/// What a frozen norm adds to the variance, in a ResNet and in torchvision's detectors, whatever the backbone.
pub const EPS: f32 = 1e-5;

/// A bias `[K]`, a matrix `[K, C]` or a convolution's filters `[K, C, R, S]`.
pub struct Weight {
    masters: Vec<Tensor>,
    filters: usize,
    /// Its gain, variance, bias and mean.
    norm: Option<[Tensor; 4]>,
}

impl From<Tensor> for Weight {
    fn from(master: Tensor) -> Self {
        Self { filters: master.shape()[0], masters: vec![master], norm: None }
    }
}

impl Weight {
    /// Several joined along K, and then zeros up to so many `filters`.
    #[track_caller]
    pub fn stacked(masters: Vec<Tensor>, filters: usize) -> Self {
        let is_alike = masters.iter().all(|master| master.shape()[1..] == masters[0].shape()[1..]);
        let own: usize = masters.iter().map(|master| master.shape()[0]).sum();
        assert!(is_alike && (1..=filters).contains(&own), "cannot stack {masters:?} into {filters} filters");
        Self { masters, filters, norm: None }
    }

    /// With the scale of a frozen batch norm folded in. It comes out as two tensors, the second being the norm's shift.
    #[track_caller]
    pub fn normed(master: Tensor, [gain, bias, mean, variance]: [Tensor; 4]) -> Self {
        let norm = [gain, variance, bias, mean].map(|vector| vector.detach().cast(DType::F32).contiguous());
        let fits = norm.iter().all(|vector| vector.shape() == [master.shape()[0]]);
        assert!(fits, "{norm:?} is no norm of the outputs of {master:?}");
        Self { norm: Some(norm), ..master.into() }
    }

    /// [`normed`](Self::normed), of a convolution without a bias.
    #[track_caller]
    pub(crate) fn folded(conv: &Conv2d, norm: &BatchNorm2d) -> Self {
        let BatchNorm2d { weight, bias, running_mean, running_var, .. } = norm;
        Self::normed(conv.weight.tensor(), [weight, bias, running_mean, running_var].map(Param::tensor))
    }

    fn shape(&self) -> Shape {
        let mut shape = self.masters[0].shape();
        shape[0] = self.filters;
        shape
    }

    /// Whether its master is as kernels read it.
    fn is_ready(&self, dtype: DType) -> bool {
        let (master, shape) = (&self.masters[0], self.shape());
        let layout = if shape.len() == 4 { Layout::channels_last(shape) } else { Layout::contiguous(shape) };
        self.norm.is_none() && master.shape() == shape && master.dtype() == dtype && master.layout().matches(&layout)
    }
}

/// `[K, C, taps]`, off the tape.
fn by_tap(weight: &Tensor) -> Tensor {
    let shape = weight.shape();
    weight.clone().detach().reshape([shape[0], shape.get(1).copied().unwrap_or(1), shape.iter().skip(2).product()])
}

/// Weights that are cast together, to one dtype and channels-last.
pub struct Weights {
    list: Vec<Weight>,
    dtype: DType,
}

/// What takes a gradient back to one master.
struct Way {
    /// The output that it is a part of, and its first filter there.
    output: usize,
    first: usize,
    shape: Shape,
    /// As `[K, C, taps]`.
    layout: Layout,
    dtype: DType,
    /// The norm's gain and variance.
    norm: Option<[Saved; 2]>,
}

impl Weights {
    /// They must have floats, and lie on one device.
    pub fn new(list: impl IntoIterator<Item = impl Into<Weight>>, dtype: DType) -> Self {
        Self { list: list.into_iter().map(Into::into).collect(), dtype }
    }

    /// Each weight in turn, on the tape. Saves the norms of those that train.
    #[track_caller]
    pub fn prepare(&self) -> Vec<Tensor> {
        self.attach(self.cast())
    }

    /// The first half of `prepare`, whose result may serve several uses. It lacks the weights that need no copy.
    #[track_caller]
    pub fn cast(&self) -> Vec<Tensor> {
        let unready: Vec<_> = self.list.iter().filter(|weight| !weight.is_ready(self.dtype)).collect();
        let Some(first) = unready.first() else { return Vec::new() };
        let weights = unready.iter().map(|weight| (weight.masters.len(), weight.norm.is_some())).collect();
        let mut call = Call::new(first.masters[0].device(), CastWeights { weights, eps: EPS });
        for weight in &unready {
            let masters: Vec<_> = weight.masters.iter().map(by_tap).collect();
            let [_, channels, taps] = masters[0].dims();
            call = call.inputs(&masters).inputs(weight.norm.iter().flatten());
            call = call.output([weight.filters, taps, channels], self.dtype);
            if weight.norm.is_some() {
                call = call.output([weight.filters], self.dtype);
            }
        }
        call.run_vec()
    }

    /// The second half of `prepare`, for one use. The gradients of several uses add up in the masters' precision.
    #[track_caller]
    pub fn attach(&self, casts: Vec<Tensor>) -> Vec<Tensor> {
        let unready = self.list.iter().filter(|weight| !weight.is_ready(self.dtype));
        let entry = TapeEntry::new(unready.flat_map(|weight| &weight.masters));
        let (mut casts, mut results, mut trained, mut ways) = (casts.into_iter(), Vec::new(), Vec::new(), Vec::new());
        for weight in &self.list {
            if weight.is_ready(self.dtype) {
                results.push(Some(weight.masters[0].clone()));
                continue;
            }
            let (inputs, mut first) = (ways.len()..ways.len() + weight.masters.len(), 0);
            for (input, master) in inputs.clone().zip(&weight.masters) {
                ways.push(entry.wants(input).then(|| Way {
                    output: trained.len(),
                    first,
                    shape: master.shape(),
                    layout: by_tap(master).layout().packed(),
                    dtype: master.dtype(),
                    norm: weight.norm.as_ref().map(|[gain, variance, ..]| [gain.save(), variance.save()]),
                }));
                first += master.shape()[0];
            }
            let cast = casts.next().expect("each weight was cast").transpose(1, 2).reshape(weight.shape());
            if ways[inputs].iter().any(Option::is_some) {
                trained.push(cast);
                results.push(None);
            } else {
                results.push(Some(cast));
            }
            results.extend(weight.norm.as_ref().map(|_| casts.next()));
        }
        let mut trained = entry.record_many(trained, |gradients, slots| take_back(ways, &gradients, slots)).into_iter();
        results.into_iter().filter_map(|result| result.or_else(|| trained.next())).collect()
    }
}

fn take_back(ways: Vec<Option<Way>>, gradients: &[Option<Tensor>], slots: &mut Slots<'_>) {
    let reached = ways.into_iter().enumerate().filter_map(|(input, way)| {
        let gradient = by_tap(gradients[way.as_ref()?.output].as_ref()?).transpose(1, 2).contiguous();
        Some((input, way?, gradient, slots.take(input)))
    });
    let reached: Vec<_> = reached.collect();
    let Some((_, _, gradient, _)) = reached.first() else { return };
    let masters = reached.iter().map(|(_, way, _, partial)| [way.norm.is_some(), partial.is_some()]).collect();
    let (mut call, mut inputs) = (Call::new(gradient.device(), UncastGradients { masters, eps: EPS }), Vec::new());
    for (input, Way { first, shape, layout, dtype, norm, .. }, gradient, partial) in reached {
        call = call
            .input(&gradient.narrow(0, first, shape[0]))
            .inputs(norm.map(|norm| norm.map(Saved::take)).iter().flatten());
        call = match partial {
            Some(partial) => call.update(partial.reshape(layout.shape)),
            None => call.output_with_layout(layout, dtype),
        };
        inputs.push((input, shape));
    }
    for ((input, shape), gradient) in inputs.into_iter().zip(call.run_vec()) {
        slots.add(input, gradient.reshape(shape));
    }
}

/// Those of a layer that was made with a bias.
pub(crate) fn weight_and_bias(weight: &Param, bias: &Option<Param>) -> [Tensor; 2] {
    [weight.tensor(), bias.as_ref().expect("it was made with a bias").tensor()]
}
