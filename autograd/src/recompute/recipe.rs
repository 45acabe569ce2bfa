use std::{
    mem,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use ebbtide_device::{Device, Kernel};
use parking_lot::Mutex;

use super::{
    region::{self, Path},
    saved::Keeper,
};
use crate::{
    deferred_drop::drop_iteratively,
    storage::{Storage, Target, View, execute},
};

/// A kernel call that can run again.
pub(crate) struct Recipe {
    /// Later calls have higher numbers, so operands come before their readers.
    pub(super) sequence: u64,
    pub(super) path: Path,
    device: Device,
    kernel: Box<dyn Kernel>,
    pub(super) inputs: Vec<(Source, View)>,
    pub(super) outputs: Vec<(Target<Source>, View)>,
    pub(super) products: Vec<Mutex<Product>>,
}

/// The state of one output.
#[derive(Default)]
pub(super) struct Product {
    pub live: Weak<Storage>,
    /// Those who saved it without its bytes.
    pub waiting: Vec<Weak<Keeper>>,
}

/// Where a recipe gets an operand.
pub(super) enum Source {
    /// From within its own region: made again when needed, and never kept for this recipe's sake.
    Inside(Arc<Recipe>, usize),
    /// From outside: saved, as an op would save it.
    Outside(Arc<Keeper>),
}

/// The call and the output that a storage came from. See Note [Recipes own upwards only].
pub(crate) struct Origin(Weak<Recipe>, usize);

impl Storage {
    pub(super) fn maker(&self) -> Option<(Arc<Recipe>, usize)> {
        let Origin(recipe, output) = self.origin.as_ref()?;
        Some((recipe.upgrade()?, *output))
    }
}

/// Makes a recipe of a call that is about to run in a region. Outside one, it gives the kernel back.
pub(crate) fn record(
    device: &Device,
    kernel: Box<dyn Kernel>,
    inputs: &[(Arc<Storage>, View)],
    outputs: &[(Target<Arc<Storage>>, View)],
) -> Result<Arc<Recipe>, Box<dyn Kernel>> {
    static NEXT_SEQUENCE: AtomicU64 = AtomicU64::new(0);

    let Some(path) = region::current() else { return Err(kernel) };
    let source = |storage: &Arc<Storage>| match storage.maker() {
        Some((recipe, output)) if recipe.path.starts_with(&path) => Source::Inside(recipe, output),
        _ => Source::Outside(Keeper::new(storage)),
    };
    let recipe = Arc::new(Recipe {
        sequence: NEXT_SEQUENCE.fetch_add(1, Ordering::Relaxed),
        device: device.clone(),
        kernel,
        inputs: inputs.iter().map(|(storage, view)| (source(storage), *view)).collect(),
        outputs: outputs.iter().map(|(target, view)| (target.map(source), *view)).collect(),
        products: outputs.iter().map(|_| Mutex::default()).collect(),
        path,
    });
    region::keep_while_open(recipe.clone());
    Ok(recipe)
}

impl Recipe {
    /// Runs the kernel on its operands, for the first time or again.
    pub fn run(
        self: &Arc<Self>,
        inputs: Vec<(Arc<Storage>, View)>,
        outputs: Vec<(Target<Arc<Storage>>, View)>,
    ) -> Vec<Arc<Storage>> {
        let buffers = execute(&self.device, &*self.kernel, inputs, outputs);
        let store = |(output, buffer): (usize, Result<_, _>)| {
            // A failed value has no origin: whoever saves it keeps the error, and does not try again.
            let origin = buffer.is_ok().then(|| Origin(Arc::downgrade(self), output));
            let storage = Storage::new(&self.device, buffer, origin);
            if storage.origin.is_some() {
                self.products[output].lock().live = Arc::downgrade(&storage);
            }
            storage
        };
        buffers.into_iter().enumerate().map(store).collect()
    }
}

impl Drop for Recipe {
    fn drop(&mut self) {
        drop_iteratively((mem::take(&mut self.inputs), mem::take(&mut self.outputs)));
    }
}
