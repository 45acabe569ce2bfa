//! The one list of the built-in kernels.

use std::{
    any::{Any, TypeId},
    sync::LazyLock,
};

use foldhash::HashMap;

use crate::Kernel;

type Downcast = fn(&dyn Any) -> Option<BuiltIn<'_>>;

macro_rules! list {
    ($($kernel:ident,)*) => {
        /// A built-in kernel. Each back end matches on it without a wildcard, so one that lacks a kernel does not compile.
        #[derive(Clone, Copy)]
        pub enum BuiltIn<'a> {
            $($kernel(&'a super::$kernel),)*
        }

        static BY_TYPE: LazyLock<HashMap<TypeId, Downcast>> = LazyLock::new(|| {
            let mut table = HashMap::<_, Downcast>::default();
            $(table.insert(TypeId::of::<super::$kernel>(), |any| any.downcast_ref().map(BuiltIn::$kernel));)*
            table
        });
    };
}

list! {
    Map,
    Chain,
    Gather,
    ScatterAdd,
    Reduce,
    Sort,
    Scan,
    PackSigns,
    ApplySigns,
    RecurrentForward,
    RecurrentBackward,
    MatMul,
    Sum,
    AttentionForward,
    AttentionBackward,
    AttentionBiasGrad,
    ConvForward,
    ConvDataGrad,
    ConvWeightGrad,
    ChannelMoments,
    RunningMoments,
    FoldNorm,
    Normalize,
    NormParamGrads,
    ReluAndNormParamGrads,
    NormInputGrad,
    MaxPool,
    MaxPoolBackward,
    AvgPool,
    AvgPoolBackward,
    UpsampleNearest,
    UpsampleNearestBackward,
    Resize,
    ResizeBackward,
    AdaptiveMaxPool,
    AdaptiveMaxPoolBackward,
    RowNorm,
    RowNormBackward,
    RowNormParamGrads,
    GroupNormFactors,
    GroupNormGradFactors,
    Softmax,
    LogSoftmax,
    CrossEntropy,
    CrossEntropyBackward,
    CrossEntropyToGradient,
    WeightedCrossEntropy,
    WeightedCrossEntropyToGradient,
    CtcPaths,
    CtcGradient,
    SelectRows,
    AddRows,
    FindNotFinite,
    UpdateWeights,
    UpdateByChain,
    Random,
    RandomIntegers,
}

impl<'a> BuiltIn<'a> {
    /// `None` for a kernel that brings its own code.
    pub fn of(kernel: &'a dyn Kernel) -> Option<Self> {
        let any: &dyn Any = kernel;
        BY_TYPE.get(&any.type_id())?(any)
    }
}

/// A copy of an optimiser's update. The built-in ones give the same bits on the host's cores as on the card.
pub(crate) fn for_host(kernel: &dyn Kernel) -> Option<Box<dyn Kernel>> {
    match BuiltIn::of(kernel)? {
        BuiltIn::UpdateWeights(kernel) => Some(Box::new(kernel.clone())),
        BuiltIn::UpdateByChain(kernel) => Some(Box::new(kernel.clone())),
        _ => None,
    }
}
