use std::{
    mem,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use ebbtide_device::{Category, Device, Kernel, Phase, Place, Work};
use parking_lot::Mutex;

use super::{
    ancestry::Holds,
    evict::Evictor,
    keeper::Keeper,
    region::{self, Path},
};
use crate::{
    deferred_drop::drop_iteratively,
    is_grad_enabled,
    storage::{Storage, Target, View, execute},
};

/// A recipe keeps an operand that is this many times smaller than its outputs. Otherwise the loss of a bias or a list of
/// indices would stop a large value from being evicted.
pub(super) const SMALL_OPERAND_RATIO: usize = 16;

/// A kernel call that can run again. See Note [Who owns a recipe].
pub(crate) struct Recipe {
    /// Later calls have higher numbers, so operands come before their readers.
    pub(super) sequence: u64,
    pub(super) path: Path,
    pub(super) device: Device,
    place: Place,
    kernel: Box<dyn Kernel>,
    pub(super) cost: f64,
    pub(super) inputs: Vec<(Source, View)>,
    pub(super) outputs: Vec<(Target<Source>, View)>,
    pub(super) products: Vec<Mutex<Product>>,
}

/// The state of one output.
#[derive(Default)]
pub(super) struct Product {
    pub live: Weak<Storage>,
    /// Those who saved it, with or without its bytes.
    pub keepers: Vec<Weak<Keeper>>,
    /// Those of the evicted values whose replay starts from it.
    pub dependants: Vec<Weak<Holds>>,
}

/// Where a recipe gets an operand.
pub(super) enum Source {
    /// From within its own region: made again when needed, and never kept for this recipe's sake.
    Inside(Arc<Recipe>, usize),
    /// Saved, as an op would save it.
    Kept(Arc<Keeper>),
    /// Not held in any way: it may live on, be made again, or be gone for good.
    Loose(Weak<Storage>, Origin),
}

/// The call and the output that a storage came from.
#[derive(Clone)]
pub(crate) enum Origin {
    Unknown,
    /// A call in a region or a tracked op.
    Recorded(Weak<Recipe>, usize),
    /// Another call that had no operands. It serves only once the storage is gone, and is never a reason to evict it.
    FromNothing(Arc<Recipe>, usize),
}

impl Origin {
    fn maker(&self) -> Option<(Arc<Recipe>, usize)> {
        let Self::Recorded(recipe, output) = self else { return None };
        Some((recipe.upgrade()?, *output))
    }

    /// Where a replay gets the value, if not from the storage itself.
    pub(super) fn to_remake(&self, storage: &Weak<Storage>) -> Option<(Arc<Recipe>, usize)> {
        match self {
            Self::FromNothing(recipe, output) if storage.strong_count() == 0 => Some((recipe.clone(), *output)),
            _ => self.maker(),
        }
    }
}

impl Storage {
    pub(super) fn maker(&self) -> Option<(Arc<Recipe>, usize)> {
        self.origin.maker()
    }
}

/// Runs a call for the first time, and leaves a recipe if one may be needed.
pub(crate) fn run(
    device: &Device,
    kernel: Box<dyn Kernel>,
    inputs: Vec<(Arc<Storage>, View)>,
    outputs: Vec<(Target<Arc<Storage>>, View)>,
) -> Vec<Arc<Storage>> {
    if region::is_recording() {
        let recipe = record(device, kernel, &inputs, &outputs);
        region::hand_to_owner(recipe.clone());
        return recipe.run(inputs, outputs);
    }
    let has_operands = !inputs.is_empty() || outputs.iter().any(|(target, _)| matches!(target, Target::Update(_)));
    if has_operands || !is_grad_enabled() {
        let buffers = execute(device, &*kernel, inputs, outputs);
        return buffers.into_iter().map(|buffer| Storage::new(device, buffer, Origin::Unknown)).collect();
    }
    let recipe = record(device, kernel, &inputs, &outputs);
    let buffers = execute(device, &*recipe.kernel, inputs, outputs).into_iter().enumerate();
    buffers.map(|(output, buffer)| Storage::new(device, buffer, Origin::FromNothing(recipe.clone(), output))).collect()
}

fn record(
    device: &Device,
    kernel: Box<dyn Kernel>,
    inputs: &[(Arc<Storage>, View)],
    outputs: &[(Target<Arc<Storage>>, View)],
) -> Arc<Recipe> {
    static NEXT_SEQUENCE: AtomicU64 = AtomicU64::new(0);

    let path = region::path();
    let source = |storage: &Arc<Storage>, small: usize| match storage.maker() {
        Some((recipe, output)) if !path.is_empty() && recipe.path.starts_with(&path) => Source::Inside(recipe, output),
        _ if !path.is_empty() || storage.bytes() <= small => Source::Kept(Keeper::new(storage, Category::KeptInputs)),
        _ => Source::Loose(Arc::downgrade(storage), storage.origin.clone()),
    };
    let small = outputs.iter().map(|(_, view)| view.bytes()).sum::<usize>() / SMALL_OPERAND_RATIO;
    let views = inputs.iter().map(|(_, view)| view).chain(outputs.iter().map(|(_, view)| view));
    Arc::new(Recipe {
        sequence: NEXT_SEQUENCE.fetch_add(1, Ordering::Relaxed),
        device: device.clone(),
        place: Place::current(),
        cost: Work::of(&*kernel, views.map(|view| (view.dtype, view.layout)), inputs.len()).cost(),
        kernel,
        inputs: inputs.iter().map(|(storage, view)| (source(storage, small), *view)).collect(),
        outputs: outputs.iter().map(|(target, view)| (target.map(|storage| source(storage, 0)), *view)).collect(),
        products: outputs.iter().map(|_| Mutex::default()).collect(),
        path,
    })
}

impl Recipe {
    /// Runs the kernel on its operands.
    pub fn run(
        self: &Arc<Self>,
        inputs: Vec<(Arc<Storage>, View)>,
        outputs: Vec<(Target<Arc<Storage>>, View)>,
    ) -> Vec<Arc<Storage>> {
        let buffers = execute(&self.device, &*self.kernel, inputs, outputs);
        let store = |(output, buffer): (usize, Result<_, _>)| {
            // A failed value has no origin: whoever saves it keeps the error, and does not try again.
            if buffer.is_err() {
                return Storage::new(&self.device, buffer, Origin::Unknown);
            }
            // When it runs again for the sake of another output, one that is still alive stays the only copy.
            let mut product = self.products[output].lock();
            product.live.upgrade().unwrap_or_else(|| {
                let storage = Storage::new(&self.device, buffer, Origin::Recorded(Arc::downgrade(self), output));
                product.live = Arc::downgrade(&storage);
                storage
            })
        };
        buffers.into_iter().enumerate().map(store).collect()
    }

    /// Where reports put its replay.
    pub(super) fn place_of_replay(&self) -> Place {
        Place { phase: Phase::Recompute, ..self.place.clone() }
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = &Source> {
        let updated = self.outputs.iter().filter_map(|(target, _)| match target {
            Target::Update(source) => Some(source),
            Target::New { .. } => None,
        });
        self.inputs.iter().map(|(source, _)| source).chain(updated)
    }

    /// Those who still want an output.
    pub(super) fn keepers(&self, output: usize) -> Vec<Arc<Keeper>> {
        self.products[output].lock().keepers.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Drop for Recipe {
    fn drop(&mut self) {
        for (output, product) in self.products.iter_mut().enumerate() {
            if !product.get_mut().keepers.is_empty() {
                self.device.reclaimer::<Evictor>().forget((self.sequence, output));
            }
        }
        drop_iteratively((mem::take(&mut self.inputs), mem::take(&mut self.outputs)));
    }
}
