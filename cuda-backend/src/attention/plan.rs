//! Choosing a fused engine, from cuDNN's ranking. Nothing is timed, so a card and a cuDNN version always choose alike.

use cudarc::cudnn::sys::cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A;

use super::{
    builder::{Binding, Builder},
    graph::Problem,
};
use crate::cudnn::{CudnnResult, Descriptor, Target, last_error};

/// NVIDIA's own front end refuses attention on these, for their known bugs.
const FAULTY_CUDNNS: [usize; 2] = [91000, 91001];

pub(super) struct Plan {
    pub descriptor: Descriptor,
    // cuDNN does not promise that a plan copies what it was made from.
    _sources: [Descriptor; 3],
    pub graph: Builder,
}

/// Compiles the best plan that fits the workspace, or gives cuDNN's reasons for having none. An engine may still
/// decline when it is run, so the search does the first run, through `execute`.
pub(super) fn choose(
    problem: &Problem,
    version: usize,
    target: Target<'_>,
    execute: impl Fn(&Descriptor, &[(i64, Binding)]) -> CudnnResult<()>,
) -> CudnnResult<Result<Plan, String>> {
    if FAULTY_CUDNNS.contains(&version) {
        return Ok(Err("its attention has known bugs, which 9.10.2 mends".into()));
    }
    let rank = || {
        let builder = problem.graph(version)?;
        let graph = target.graph(&builder.operations)?;
        CudnnResult::Ok((target.rank(&graph, CUDNN_HEUR_MODE_A)?, graph, builder))
    };
    let ((heuristic, configs), graph, builder) = match rank() {
        Ok(ranked) => ranked,
        Err(failure) => return Ok(Err(failure.to_string())),
    };
    let room = problem.workspace_bytes - problem.scratch().engine;
    if configs.is_empty() {
        let log = "CUDNN_LOGLEVEL_DBG=2 CUDNN_LOGDEST_DBG=stderr";
        return Ok(Err(format!("it offers no engine ({}). Run with {log} to see more", last_error())));
    }
    let mut reasons = Vec::new();
    for config in configs {
        match target.build(&config) {
            Err(failure) => reasons.push(failure.to_string()),
            Ok((_, needed)) if needed > room => reasons.push(format!("an engine needs {needed} bytes, and has {room}")),
            Ok((descriptor, _)) => match execute(&descriptor, &builder.bindings) {
                Err(failure) if failure.is_unsupported() => reasons.push(failure.to_string()),
                outcome => {
                    let plan = Plan { descriptor, _sources: [config, heuristic, graph], graph: builder };
                    return outcome.map(|()| Ok(plan));
                }
            },
        }
    }
    reasons.dedup();
    Ok(Err(reasons.join("; ")))
}
