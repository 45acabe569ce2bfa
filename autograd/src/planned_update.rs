//! An update in place that is written as plain ops. Planning it does all that can fail and changes nothing, so many
//! updates can be planned first and then run as a whole.

use ebbtide_device::{
    Result, Secured, Shape,
    kernels::{Chain, MapOp, Source, Term, UpdateByChain},
};

use crate::{
    Tensor, off_the_tape,
    recompute::{Handle, Trace, View, lazily, trace},
};

/// One kernel that overwrites some tensors, its *targets*, with the inputs that it reads beside them.
pub struct PlannedUpdate {
    kernel: UpdateByChain,
    shape: Shape,
    inputs: Vec<Tensor>,
}

impl PlannedUpdate {
    /// Any result can be copied from an input, and a chain holds that, the target twice, and a verdict.
    pub const MAX_TARGETS: usize = (Chain::MAX_ARRAYS - 1) / 3;

    /// `compute` gives a new value like each of `targets`, which fill their buffers and lie alike. The elementwise ops
    /// that it ends in become the kernel. Its other ops run now, and their results are kept.
    pub fn new(name: &'static str, targets: &[Tensor], compute: impl FnOnce() -> Vec<Tensor>) -> Result<Self> {
        fn parts(tensors: &[Tensor]) -> Vec<(&Handle, View)> {
            tensors.iter().map(|tensor| (&tensor.value, tensor.view)).collect()
        }
        let (device, layout) = (targets[0].device(), targets[0].layout());
        let mut results = off_the_tape(|| lazily(compute));
        let are_alike =
            results.len() == targets.len() && results.iter().zip(targets).all(|(new, old)| new.is_like(old));
        assert!(are_alike, "{name} cannot replace {targets:?} with {results:?}");
        results.iter().try_for_each(|result| device.verify(&result.checks))?;

        let mut traced = trace(&parts(targets), &parts(&results));
        if traced.is_none() {
            results =
                off_the_tape(|| results.into_iter().map(|new| new.clone().copy_as(new.dtype(), layout)).collect());
            results.iter().try_for_each(Tensor::check)?;
            traced = trace(&parts(targets), &parts(&results));
        }
        drop(results);
        let Trace { chain, inputs } = traced.expect("a chain can copy each result");
        let inputs = Vec::from_iter(inputs.into_iter().map(|(value, view)| Tensor::new(value, view)));
        inputs.iter().try_for_each(Tensor::check)?;
        Ok(Self { kernel: UpdateByChain { name, chain }, shape: layout.shape, inputs })
    }

    /// Makes it change nothing unless `verdict`, which is one number, is 0.
    pub fn unless(&mut self, verdict: &Tensor) -> &Self {
        let Chain { terms, results, .. } = &mut self.kernel.chain;
        let mask = terms.len() as u8;
        terms.push(Term { source: Source::Input(self.inputs.len()), dtype: verdict.dtype() });
        for (old, result) in results.iter_mut().enumerate() {
            let source = Source::Op(MapOp::Where, [old as u8, *result, mask]);
            terms.push(Term { source, dtype: terms[old].dtype });
            *result = terms.len() as u8 - 1;
        }
        self.inputs.push(verdict.clone().broadcast_to(self.shape));
        self
    }

    /// Makes sure that [`run`](Self::run) will find room for its inputs and these, which include its targets.
    pub fn secure(&self, others: &[&Tensor]) -> Result<Secured> {
        Tensor::secure(&self.kernel, &Vec::from_iter(others.iter().copied().chain(&self.inputs)))
    }

    /// The targets have the values that they had when it was planned, and are exclusive.
    #[track_caller]
    pub fn run<'a>(&self, targets: impl IntoIterator<Item = &'a mut Tensor>) -> Result<()> {
        Tensor::overwrite(&self.kernel, &Vec::from_iter(&self.inputs), targets)
    }
}
