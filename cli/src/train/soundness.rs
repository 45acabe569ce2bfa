//! What weights must pass before they may replace a save.

use std::{cell::OnceCell, sync::Arc};

use ebbtide::{
    Device, Error, Result,
    nn::Weights,
    prelude::*,
    vision::{
        Batch, MaskRcnn,
        data::{Dataset, Loader, LoaderOptions, Sample},
    },
};

use super::{recipe::Recipe, set::Set};
use crate::run_folder::RunFolder;

/// A loss has diverged once it is past both this, which is worse than knowing nothing, and a multiple of the run's first.
const MAX_SOUND_LOSS: f32 = 10.0;
const MAX_GROWTH: f32 = 3.0;
/// So that one hard or mislabelled photo is outvoted.
const CHECKED_PHOTOS: usize = 3;
/// The values in a disk's sector.
const SECTOR: usize = 128;
const CHECKSUMS_KEY: &str = "ebbtide_checksums";

/// A step's loss tells of the weights before its update. Those after it are tried on a few training photos.
pub struct DivergenceCheck {
    /// All have objects: weights that call everything background have no loss on the others.
    photos: Set,
    options: LoaderOptions,
    samples: OnceCell<Vec<Vec<Sample>>>,
}

impl DivergenceCheck {
    pub fn new(train: &Set, recipe: &Recipe) -> Self {
        let options = recipe.plain_batches(1).crops_on_objects(1.0).threads(1);
        Self { photos: train.some_with_objects(CHECKED_PHOTOS), options, samples: OnceCell::new() }
    }

    /// A batch of one from each photo that can be read.
    fn samples(&self) -> &[Vec<Sample>] {
        let first = |at| Loader::new(Arc::new(self.photos.select(&[at])), self.options.clone()).ok()?.next()?.ok();
        self.samples.get_or_init(|| (0..self.photos.len()).filter_map(first).collect())
    }

    /// The loss that shows the model to have diverged, if it has. It takes the losses of the run's first and last step.
    pub fn diverged_loss(&self, model: &MaskRcnn, device: &Device, [first, last]: [f32; 2]) -> Result<Option<f32>> {
        let mut losses = Vec::new();
        // A run that has failed on a photo is saved too, so one that cannot be read or does not fit has no say.
        for samples in self.samples() {
            let batch = Batch::from_samples(samples.clone(), device);
            match no_grad(|| model.losses(&batch, &mut Generator::new(0))?.total().item::<f32>()) {
                Err(Error::OutOfMemory(_)) => {}
                loss => losses.push(loss?),
            }
        }
        if losses.is_empty() {
            losses.push(last);
        }
        let (tried, most) = (losses.len(), MAX_SOUND_LOSS.max(MAX_GROWTH * first));
        losses.retain(|loss| !loss.is_finite() || *loss > most);
        Ok((2 * losses.len() > tried).then(|| losses[0]))
    }
}

/// Checks a state without checksums against the run's model, which a resume writes anew from it. The two hold the
/// same weights, unless the run was killed between them: then the state is later, and nearly all that trains differs.
pub fn check_state(state: &Weights, folder: &RunFolder) -> Result<()> {
    if state.metadata(CHECKSUMS_KEY).is_some() {
        return Ok(());
    }
    let refuse = |cause: String| {
        Error::file(folder.state_path(), format!("{cause}. To go on from the run's model in a new run, use --weights"))
    };
    let model = Weights::open(folder.model_path()).ok();
    let (mut trained, mut differing) = (0, 0);
    for name in state.names() {
        let values = state.floats(name)?;
        if let Some(value) = values.iter().find(|value| !value.is_finite()) {
            return Err(refuse(format!("`{name}` holds {value}: the file is damaged, or its training diverged")));
        }
        let Some(kept) = model.as_ref().and_then(|model| model.floats(name).ok()) else { continue };
        let is_blank = |values: &[f32]| values.iter().all(|&value| value == 0.0);
        if values.chunks(SECTOR).zip(kept.chunks(SECTOR)).any(|(own, kept)| is_blank(own) && !is_blank(kept)) {
            return Err(refuse(format!("it is damaged: `{name}` has zeros where the run's model has weights")));
        }
        trained += usize::from(state.metadata(&format!("optimizer.steps.{name}")).is_some());
        differing += usize::from(values != kept);
    }
    if (1..=trained / 2).contains(&differing) {
        return Err(refuse(format!(
            "it differs from model.safetensors in {differing} of their tensors, so one of the two is damaged. If that \
             is the model, move it away and resume"
        )));
    }
    Ok(())
}
