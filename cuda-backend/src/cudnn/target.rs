//! From a graph's operations to a plan, and from addresses to a run of it.

use cudarc::cudnn::sys::{cudnnBackendAttributeName_t::*, cudnnBackendDescriptorType_t::*, cudnnBackendHeurMode_t};

use super::{CudnnResult, Descriptor, Handle, Pointer};

/// The card that plans are made for.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Card(&'a Handle),
    /// A card's properties, with which cuDNN plans on a machine that has none.
    #[cfg(test)]
    Described(&'a Descriptor),
}

impl Target<'_> {
    pub fn graph(self, operations: &[Descriptor]) -> CudnnResult<Descriptor> {
        let graph = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .with_all(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations)?;
        match self {
            Self::Card(handle) => graph.with(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, &handle.raw())?,
            #[cfg(test)]
            Self::Described(_) => graph,
        }
        .finalize("the graph")
    }

    /// The heuristic, and its engine configurations with the best first.
    pub fn rank(self, graph: &Descriptor, mode: cudnnBackendHeurMode_t) -> CudnnResult<(Descriptor, Vec<Descriptor>)> {
        let heuristic = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
            .with(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)?
            .with(CUDNN_ATTR_ENGINEHEUR_MODE, &mode)?;
        let heuristic = match self {
            Self::Card(_) => heuristic,
            #[cfg(test)]
            Self::Described(card) => heuristic.with(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, card)?,
        }
        .finalize("the heuristic")?;
        let blank = || Descriptor::new(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
        let configs = heuristic.read_all(CUDNN_ATTR_ENGINEHEUR_RESULTS, blank)?;
        Ok((heuristic, configs))
    }

    /// The plan of an engine configuration, and the workspace that it needs.
    pub fn build(self, config: &Descriptor) -> CudnnResult<(Descriptor, usize)> {
        let plan = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?;
        let plan = match self {
            Self::Card(handle) => plan.with(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, &handle.raw())?,
            #[cfg(test)]
            Self::Described(card) => plan.with(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, card)?,
        };
        let plan = plan.with(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config)?.finalize("a plan")?;
        let mut workspace_bytes = [0_i64];
        plan.read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, &mut workspace_bytes)?;
        Ok((plan, workspace_bytes[0] as usize))
    }
}

/// Where the tensors of one run lie.
pub(crate) fn variant_pack(names: &[i64], pointers: &[Pointer], workspace: Pointer) -> CudnnResult<Descriptor> {
    Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
        .with_all(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, names)?
        .with_all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, pointers)?
        .with(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, &workspace)?
        .finalize("the addresses")
}
