//! Attention through cuDNN's fused engines. What they do not take goes to our own kernels.
//! The context must be current.

mod builder;
mod graph;
mod padding;
mod plan;

use std::{num::NonZero, ptr, sync::OnceLock};

use ebbtide_device::{CudaCall, DType, Error, Result, kernels::Attention};
use foldhash::fast::RandomState;
use lru::LruCache;

use crate::{
    cudnn::{CudnnResult, Descriptor, Handle, Pointer, Target, variant_pack},
    kernels::{
        attention_job::{Job, strides},
        epilogue,
    },
    libraries,
    stream::Stream,
};
use builder::Binding;
use graph::Problem;
use plan::Plan;

/// Each holds a compiled kernel on the card.
const MAX_PLANS: NonZero<usize> = NonZero::new(256).unwrap();
const FIRST_ARCH: u32 = 80;
/// Earlier engines add to `dq`'s sums without clearing them.
const FIRST_CUDNN_THAT_CLEARS: usize = 90600;
/// Shorter sequences do not fill one of cuDNN's tiles, and decoding would compile a kernel for every token.
const MIN_LENGTH: usize = 64;
/// Unless it is told the lengths, backward scores the rest of a partial tile as 0. That overflows, and gives NaN, where
/// a query's true scores are all far below 0.
const TILE: usize = 128;

static FIRST_REFUSAL: OnceLock<String> = OnceLock::new();

/// Why cuDNN turned down an attention that should have suited it, if this process has seen that.
#[doc(hidden)]
pub fn attention_refusal() -> Option<&'static str> {
    FIRST_REFUSAL.get().map(String::as_str)
}

pub(crate) struct FusedAttention {
    /// `None` where cuDNN declined.
    plans: LruCache<Problem, Option<Plan>, RandomState>,
    version: usize,
    // After the plans that were made with it.
    handle: Handle,
}

impl FusedAttention {
    /// The stream must outlive it.
    pub fn new(stream: &Stream) -> Result<Self> {
        let version = libraries::cudnn()?;
        Ok(Self {
            plans: LruCache::with_hasher(MAX_PLANS, RandomState::default()),
            version,
            handle: Handle::new(stream)?,
        })
    }

    /// Whether every cuDNN 9 should take the job on this card.
    pub fn suits(job: &Job, arch: u32) -> bool {
        let Attention { batch, heads, queries, keys, head_size, dtype, scale, .. } = job.sizes;
        arch >= FIRST_ARCH
            && dtype != DType::F32
            && scale > 0.0
            && job.sizes.is_plain()
            && job.sizes.value_size == head_size
            && (8..=128).contains(&head_size)
            && head_size.is_multiple_of(8)
            && queries.min(keys) >= MIN_LENGTH
            && [batch, heads].iter().all(|blocks| (1..=65535).contains(blocks))
            && job.has_plain_rows()
    }

    /// The job [`suits`](Self::suits) cuDNN. `None` if it declines all the same.
    pub fn run(
        &mut self,
        job: &Job,
        workspace_bytes: usize,
        call: &CudaCall<'_>,
        stream: &Stream,
    ) -> Result<Option<()>> {
        let (problem, version) = (Problem::of(job, workspace_bytes), self.version);
        if matches!(self.plans.get(&problem), Some(None)) {
            return Ok(None);
        }
        self.prepare_workspace(job, &problem, call)?;
        if self.plans.len() == MAX_PLANS.get() && !self.plans.contains(&problem) {
            // The plan that makes way may have a kernel in the queue.
            stream.wait()?;
            self.plans.pop_lru();
        }
        let execute = |plan: &Descriptor, bindings: &[(i64, Binding)]| {
            let pack = addresses(job, bindings, call.workspace, problem.scratch().engine)?;
            // SAFETY: the plan is for this job's arrays and fits its workspace. The scalars outlive the call.
            unsafe { self.handle.execute(plan, &pack) }
        };
        let describe = |cause: &dyn std::fmt::Display| format!("cuDNN {version} cannot run {problem:?}: {cause}");
        let failed = |failure| Error::Driver(describe(&failure));
        if let Some(Some(plan)) = self.plans.peek(&problem) {
            execute(&plan.descriptor, &plan.graph.bindings).map_err(failed)?;
            return padding::clear_unseen(job, call).map(Some);
        }
        match plan::choose(&problem, version, Target::Card(&self.handle), execute).map_err(failed)? {
            Ok(plan) => {
                self.plans.put(problem, Some(plan));
                padding::clear_unseen(job, call).map(Some)
            }
            Err(reasons) => {
                let refusal = describe(&reasons);
                if FIRST_REFUSAL.set(refusal.clone()).is_ok() {
                    ebbtide_device::warn(format_args!("attention falls back on slower kernels, because {refusal}"));
                }
                self.plans.put(problem, None);
                Ok(None)
            }
        }
    }

    fn prepare_workspace(&self, job: &Job, problem: &Problem, call: &CudaCall<'_>) -> Result<()> {
        let scratch = problem.scratch();
        assert!(scratch.engine <= problem.workspace_bytes, "the workspace is too small for {problem:?}");
        if problem.padded {
            // SAFETY: the workspace has room for them.
            unsafe { padding::write_lengths(job, scratch.lengths.map(|at| call.workspace + at as u64), call) }?;
        }
        if problem.backward && self.version < FIRST_CUDNN_THAT_CLEARS {
            let mut sums = job.y;
            (sums.address, sums.dtype) = (call.workspace + scratch.dq_sums as u64, DType::F32);
            epilogue::fill_with_zeros(&sums, call)?;
        }
        Ok(())
    }
}

impl Problem {
    fn of(job: &Job, workspace_bytes: usize) -> Self {
        let (sizes, backward) = (&job.sizes, job.gradients.is_some());
        let has_partial_tile = [sizes.queries, sizes.keys].iter().any(|length| !length.is_multiple_of(TILE));
        Self {
            backward,
            dtype: sizes.dtype,
            query_shape: sizes.query_shape(),
            key_shape: sizes.key_shape(),
            strides: [&job.q, &job.k, &job.v].map(strides),
            gradient_strides: job
                .gradients
                .as_ref()
                .map(|of| [&of.dq, &of.dk, &of.dv].map(strides))
                .unwrap_or_default(),
            causal: sizes.is_causal(),
            padded: job.extras.key_lengths.is_some() || backward && has_partial_tile,
            workspace_bytes,
        }
    }
}

/// The result points into `job` and `bindings`, for the scalars.
fn addresses(job: &Job, bindings: &[(i64, Binding)], workspace: u64, engine_offset: usize) -> CudnnResult<Descriptor> {
    let gradients = || job.gradients.as_ref().expect("only backward's graph has gradients");
    let on_host = |value: &f32| ptr::from_ref(value).expose_provenance() as u64;
    let address = |binding: &Binding| match binding {
        Binding::Q => job.q.address,
        Binding::K => job.k.address,
        Binding::V => job.v.address,
        Binding::Y => job.y.address,
        Binding::Lse => job.lse.address,
        Binding::Dy => gradients().dy.address,
        Binding::Dq => gradients().dq.address,
        Binding::Dk => gradients().dk.address,
        Binding::Dv => gradients().dv.address,
        Binding::Scratch(offset) => workspace + *offset as u64,
        Binding::Scale => on_host(&job.sizes.scale),
        Binding::Constant(value) => on_host(value),
    };
    let (names, pointers): (Vec<_>, Vec<_>) = bindings.iter().map(|(name, to)| (*name, Pointer(address(to)))).unzip();
    variant_pack(&names, &pointers, Pointer(workspace + engine_offset as u64))
}
