//! Choosing how to run a convolution, from cuDNN's ranking of its engines. Nothing is timed, so a card and a cuDNN
//! version always choose alike.

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t::*,
    cudnnBackendBehaviorNote_t::CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION,
    cudnnBackendDescriptorType_t::*,
    cudnnBackendHeurMode_t::*,
    cudnnBackendNumericalNote_t::{self, *},
};
use ebbtide_device::DType;

use super::graph::{Direction, Operations, Problem};
use crate::cudnn::{BehaviorNote, CudnnResult, Descriptor, NumericalNote, Target};

/// The fast engines index with 32 bits.
const MAX_ELEMENTS: usize = i32::MAX as usize;

pub(super) enum Choice {
    Run(Plan),
    /// Take at most so many images at a time, which is fewer than the batch.
    Split(usize),
    /// Take the one image in bands of so many rows of `y`, which is fewer than it has.
    Bands(usize),
    /// No engine will do, for these reasons.
    Nothing(String),
}

pub(super) struct Plan {
    pub descriptor: Descriptor,
    // cuDNN does not promise that a plan copies what it was made from.
    _sources: ([Descriptor; 3], Operations),
}

#[cfg(test)]
impl Plan {
    pub fn uses_tensor_cores(&self) -> bool {
        let [config, ..] = &self._sources.0;
        Notes::of_precompiled(config).unwrap().unwrap().has_any(&[CUDNN_NUMERICAL_NOTE_TENSOR_CORE])
    }
}

/// What kind of arithmetic an engine does.
struct Notes(Vec<NumericalNote>);

impl Notes {
    /// `None` for an engine that compiles its kernel when planned, which takes up to seconds for each shape.
    fn of_precompiled(config: &Descriptor) -> CudnnResult<Option<Self>> {
        let mut engine = [Descriptor::new(CUDNN_BACKEND_ENGINE_DESCRIPTOR)?];
        config.read(CUDNN_ATTR_ENGINECFG_ENGINE, &mut engine)?;
        let behavior = engine[0].read_all(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, || Ok(BehaviorNote(0)))?;
        if behavior.contains(&BehaviorNote(CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as u32)) {
            return Ok(None);
        }
        engine[0].read_all(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, || Ok(NumericalNote(0))).map(|notes| Some(Self(notes)))
    }

    fn has_any(&self, notes: &[cudnnBackendNumericalNote_t]) -> bool {
        notes.iter().any(|&note| self.0.contains(&NumericalNote(note as u32)))
    }

    fn is_precise_enough(&self, problem: &Problem) -> bool {
        let lossy = [CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION];
        let below_f32 = [CUDNN_NUMERICAL_NOTE_TENSOR_CORE, CUDNN_NUMERICAL_NOTE_FFT, CUDNN_NUMERICAL_NOTE_WINOGRAD];
        let full_f32 = problem.dtype == DType::F32 && !problem.settings.tf32;
        !(self.has_any(&lossy) || full_f32 && self.has_any(&below_f32))
    }
}

impl Target<'_> {
    /// The plan, whether it uses tensor cores, and its workspace. `None` if the engine is of a kind that we pass over.
    fn plan(self, config: &Descriptor, problem: &Problem) -> CudnnResult<Option<(Descriptor, bool, usize)>> {
        let Some(notes) = Notes::of_precompiled(config)?.filter(|notes| notes.is_precise_enough(problem)) else {
            return Ok(None);
        };
        let (plan, workspace_bytes) = self.build(config)?;
        Ok(Some((plan, notes.has_any(&[CUDNN_NUMERICAL_NOTE_TENSOR_CORE]), workspace_bytes)))
    }
}

/// Takes the best plan that fits the workspace. An engine may still decline when it is run, so the search does the
/// first run, through `execute`: with [`Choice::Run`], the work has been enqueued.
///
/// Some slow engine without tensor cores nearly always fits. So where a better one is too large, as when it pads an
/// odd number of channels in the workspace, the work is cut up for it.
pub(super) fn choose(
    problem: &Problem,
    target: Target<'_>,
    execute: impl Fn(&Descriptor) -> CudnnResult<()>,
) -> CudnnResult<Choice> {
    let batch = problem.x[0];
    let per_image = |shape: [usize; 5]| shape[1..].iter().product::<usize>();
    let elements = per_image(problem.x).max(per_image(problem.y));
    let indexable = (MAX_ELEMENTS / elements).max(1);
    if batch > indexable {
        return Ok(Choice::Split(indexable));
    }
    // Half of the limit is left for the rows that bands share.
    if elements > MAX_ELEMENTS
        && let Some(rows) = rows_of_a_band(problem, elements.div_ceil(MAX_ELEMENTS / 2))
    {
        return Ok(Choice::Bands(rows));
    }

    let operations = problem.operations()?;
    let graph = match target.graph(&operations.list) {
        Err(failure) if failure.is_unsupported() => return Ok(Choice::Nothing(failure.to_string())),
        graph => graph?,
    };
    let mut reasons = Vec::new();
    // The least workspace of the engines that were too large, and of those among them with tensor cores.
    let (mut min_bytes, mut min_fast_bytes) = (None, None);
    for mode in [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK] {
        let ranked = target.rank(&graph, mode).map_err(|failure| reasons.push(failure.to_string()));
        let Ok((heuristic, configs)) = ranked else { continue };
        for config in configs {
            match target.plan(&config, problem) {
                Ok(None) => reasons.push("an engine is imprecise or compiles at run time".into()),
                Err(failure) => reasons.push(failure.to_string()),
                Ok(Some((_, tensor_cores, needed))) if needed > problem.workspace_bytes => {
                    let lower =
                        |min_bytes: Option<usize>| Some(min_bytes.map_or(needed, |min_bytes| min_bytes.min(needed)));
                    (min_bytes, min_fast_bytes) =
                        (lower(min_bytes), if tensor_cores { lower(min_fast_bytes) } else { min_fast_bytes });
                    reasons.push("an engine needs more workspace".into());
                }
                Ok(Some((_, false, _)))
                    if let Some(cut) = min_fast_bytes.and_then(|needed| cut_to_fit(problem, needed)) =>
                {
                    return Ok(cut);
                }
                Ok(Some((descriptor, ..))) => match execute(&descriptor) {
                    Err(failure) if failure.is_unsupported() => reasons.push(failure.to_string()),
                    outcome => {
                        let plan = Plan { descriptor, _sources: ([config, heuristic, graph], operations) };
                        return outcome.map(|()| Choice::Run(plan));
                    }
                },
            }
        }
    }
    if let Some(cut) =
        min_bytes.and_then(|needed| cut_to_fit(problem, needed).or((batch > 1).then_some(Choice::Split(1))))
    {
        return Ok(cut);
    }
    reasons.sort();
    reasons.dedup();
    Ok(Choice::Nothing(reasons.join("; ")))
}

/// How to cut up the work for an engine that needs this much workspace for all of it, if that can make it fit.
///
/// An engine may keep a copy of its inputs there, with padded channels or rounded to TF32, and one image can be too
/// large.
fn cut_to_fit(problem: &Problem, needed: usize) -> Option<Choice> {
    let (batch, room) = (problem.x[0], problem.workspace_bytes);
    if needed <= batch * room {
        return Some(Choice::Split(batch * room / needed));
    }
    // A quarter is left for what does not shrink with a band: the weights, and the rows that it shares.
    let rows = rows_of_a_band(problem, (needed / batch).div_ceil(room - room / 4))?;
    // In 16 bits, a quarter of the room must hold the weight's gradient in `f32`, or each band's sum would be rounded.
    let is_rounded = problem.dtype != DType::F32 && matches!(problem.direction, Direction::WeightGrad { .. });
    let weights_fit = problem.w.iter().product::<usize>() * size_of::<f32>() <= room / if is_rounded { 4 } else { 2 };
    // One slice of a volume is enough work for a launch, and one row of an image is not.
    let is_thick = problem.band_side() == 0 || rows > problem.window_rows();
    (weights_fit && is_thick).then_some(if batch > 1 { Choice::Split(1) } else { Choice::Bands(rows) })
}

/// The rows of `y` in each of about so many bands, if an image can be cut at all.
fn rows_of_a_band(problem: &Problem, bands: usize) -> Option<usize> {
    let side = problem.band_side();
    let (all, window) = (problem.y[2 + side], problem.window_rows());
    let rows = all.div_ceil(bands);
    (rows < all && problem.padding[side].iter().all(|&padding| padding < window)).then_some(rows)
}
