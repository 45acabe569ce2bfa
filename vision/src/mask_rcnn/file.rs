//! A model as one file: its weights under torchvision's names, and what using them needs in the metadata.

mod coco;
mod metadata;
mod predictors;
mod torchvision;

use std::path::{Path, PathBuf};

use ebbtide_device::{Device, Error, Result};
use ebbtide_nn::{Init, Module, Selection, Weights, save_weights};
use ebbtide_vision_data::Contrast;

use super::{MaskRcnn, MaskRcnnOptions};
use predictors::is_predictor;

const MAX_CLASSES: usize = 10_000;
const MAX_CHANNELS: usize = 1024;

/// A model that was read from a file.
#[non_exhaustive]
pub struct OpenedMaskRcnn {
    /// The model.
    pub model: MaskRcnn,
    /// Without the background: label `n` is `classes[n - 1]`.
    pub classes: Vec<String>,
    /// False if nothing names the classes, which are then called `class 1`, `class 2` and so on.
    pub has_class_names: bool,
    /// The file's tensors that were left out, because they predict other classes.
    pub skipped: Vec<String>,
    /// The rule to open photos under, with [`Photo::open_with`](ebbtide_vision_data::Photo::open_with).
    pub contrast: Contrast,
    /// The model's cap on the detections in a photo.
    pub most_detections: usize,
    /// What `ebbtide train` has noted of its data.
    #[doc(hidden)]
    pub provenance: Option<String>,
}

impl MaskRcnn {
    /// Writes one safetensors file with the weights, the names of the classes, the preprocessing and the architecture.
    /// It appears whole or not at all, and torchvision loads it with `strict=True`.
    pub fn save_model(&self, path: impl AsRef<Path>, classes: &[String]) -> Result<()> {
        self.save_trained(path, classes, None)
    }

    /// With [`OpenedMaskRcnn::provenance`].
    #[doc(hidden)]
    pub fn save_trained(&self, path: impl AsRef<Path>, classes: &[String], provenance: Option<&str>) -> Result<()> {
        let (given, expected) = (classes.len(), self.options.classes_with_background - 1);
        if given != expected {
            return Err(Error::file(path.as_ref(), format!("{given} names were given for {expected} classes")));
        }
        let mut metadata = metadata::of(&self.options, classes);
        metadata.extend(provenance.map(|note| ("provenance", note.to_owned())));
        save_weights(self, path, &Vec::from_iter(metadata.iter().map(|(key, value)| (*key, value.as_str()))))
    }

    /// Reads a file of [`save_model`](Self::save_model), or a state dict of torchvision's as safetensors or `.pth`.
    ///
    /// In place of a path, `coco-v1` and `coco-v2` name torchvision's published models, and `coco` the better one, v2.
    /// They are downloaded once, into the cache of `torch.hub`, and have COCO's 80 classes. If a file or a model's
    /// folder has such a name, it is opened instead, with a warning.
    ///
    /// `adjust` gets the options that the file implies, and may change how the model runs. A state dict has no names
    /// for its classes: one with 91 outputs gets COCO's.
    ///
    /// ```no_run
    /// # use ebbtide_device::{DType, Device};
    /// # use ebbtide_vision::MaskRcnn;
    /// # let device = Device::dry();
    /// let opened = MaskRcnn::open("model.safetensors", &device, |options| options.dtype(DType::BF16))?;
    /// println!("it finds {:?}", opened.classes);
    /// # Ok::<(), ebbtide_device::Error>(())
    /// ```
    pub fn open(
        path: impl AsRef<Path>,
        device: &Device,
        adjust: impl FnOnce(MaskRcnnOptions) -> MaskRcnnOptions,
    ) -> Result<OpenedMaskRcnn> {
        match coco::fetch(path.as_ref())? {
            Some(published) => ModelFile::read(&published)?.into_published_model(device, adjust),
            None => ModelFile::read(path.as_ref())?.into_own_model(device, adjust),
        }
    }

    /// What `open` does with a published model once it is in the cache, for a file with the same shapes.
    #[doc(hidden)]
    pub fn open_as_published(path: &Path, device: &Device) -> Result<OpenedMaskRcnn> {
        ModelFile::read(path)?.into_published_model(device, |options| options)
    }

    /// Takes the weights of a saved model of the same shapes, a tensor at a time, so the device never holds both sets.
    /// An error leaves them mixed.
    #[doc(hidden)]
    pub fn reload(&mut self, path: &Path) -> Result<()> {
        let weights = Weights::open(path)?;
        self.parameters().into_iter().try_for_each(|named| weights.load_part_into(&Selection::from_iter([named])))
    }

    /// Like [`open`](Self::open), to train on `classes`. If the file has them all, in any order, each keeps what it has
    /// learnt. Otherwise the layers that predict them start anew from `init`, and `skipped` names their tensors. Unnamed
    /// classes count as the same if their number is.
    pub fn open_to_fine_tune(
        path: impl AsRef<Path>,
        classes: &[String],
        init: &mut Init,
        adjust: impl FnOnce(MaskRcnnOptions) -> MaskRcnnOptions,
    ) -> Result<OpenedMaskRcnn> {
        if !(1..=MAX_CLASSES).contains(&classes.len()) {
            return Err(Error::invalid(format!("a model has 1 to {MAX_CLASSES} classes, not {}", classes.len())));
        }
        let published = coco::fetch(path.as_ref())?;
        let file = ModelFile::read(published.as_deref().unwrap_or(path.as_ref()))?;
        let opened = file.into_model(classes.to_vec(), init, adjust)?;
        Ok(OpenedMaskRcnn { has_class_names: true, provenance: None, ..opened })
    }
}

struct ModelFile {
    path: PathBuf,
    /// Under the model's own names.
    weights: Weights,
    options: MaskRcnnOptions,
    classes: Option<Vec<String>>,
    norms_lack_eps: bool,
}

impl ModelFile {
    fn read(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { ebbtide_vision_data::hub::fetch(path)? } else { path.to_owned() };
        Self::describe(Weights::open(&path)?, &path).map_err(|cause| Error::file(&path, cause))
    }

    fn describe(weights: Weights, path: &Path) -> Result<Self, String> {
        let is_ours = metadata::is_ours(&weights)?;
        let (weights, had_older_names) = torchvision::under_current_names(weights)?;
        let mut options = torchvision::architecture(&weights)?;
        let count = options.classes_with_background - 1;
        let classes = if is_ours {
            metadata::restore(&weights, &mut options)?;
            Some(metadata::class_names(&weights, count)?)
        } else {
            Some(coco::categories()).filter(|names| names.len() == count)
        };
        let norms_lack_eps = had_older_names && !is_ours && classes.is_some();
        Ok(Self { path: path.into(), weights, options, classes, norms_lack_eps })
    }

    /// Without the outputs for the ids that COCO does not use. In any other file they may be classes of its owner's.
    fn into_published_model(
        self,
        device: &Device,
        adjust: impl FnOnce(MaskRcnnOptions) -> MaskRcnnOptions,
    ) -> Result<OpenedMaskRcnn> {
        self.into_model(coco::classes(), &mut Init::new(device, 0), adjust)
    }

    fn into_own_model(
        self,
        device: &Device,
        adjust: impl FnOnce(MaskRcnnOptions) -> MaskRcnnOptions,
    ) -> Result<OpenedMaskRcnn> {
        let numbered = || (1..self.options.classes_with_background).map(|label| format!("class {label}")).collect();
        let classes = self.classes.clone().unwrap_or_else(numbered);
        self.into_model(classes, &mut Init::new(device, 0), adjust)
    }

    fn into_model(
        self,
        classes: Vec<String>,
        init: &mut Init,
        adjust: impl FnOnce(MaskRcnnOptions) -> MaskRcnnOptions,
    ) -> Result<OpenedMaskRcnn> {
        let options = MaskRcnnOptions { classes_with_background: classes.len() + 1, ..self.options };
        let (model, has_class_names) = (MaskRcnn::new(adjust(options), init), self.classes.is_some());
        let provenance = self.weights.metadata("provenance").map(String::from);
        let skipped = self.load_into(&model, &classes)?;
        let MaskRcnnOptions { contrast, most_detections, .. } = model.options;
        Ok(OpenedMaskRcnn { model, classes, has_class_names, skipped, contrast, most_detections, provenance })
    }

    /// Gives the names of the tensors that it leaves out.
    fn load_into(self, model: &MaskRcnn, classes: &[String]) -> Result<Vec<String>> {
        let outputs = self.options.classes_with_background;
        let are_same = self.classes.as_ref().map_or(classes.len() + 1 == outputs, |own| own == classes);
        let mut skipped = Vec::new();
        match self.classes.as_ref().and_then(|own| predictors::outputs_of(classes, own)) {
            _ if are_same => {}
            Some(chosen) => {
                for (name, param) in model.parameters().into_iter().filter(|(name, _)| is_predictor(name)) {
                    let mut shape = param.tensor().shape().to_vec();
                    shape[0] = shape[0] / chosen.len() * outputs;
                    if self.weights.shape(&name) != Some(&shape) {
                        return Err(Error::file(&self.path, format!("it has no `{name}` of the shape {shape:?}")));
                    }
                    predictors::set(&param, &finite(&self.weights, &name, &self.path)?, &chosen)?;
                }
            }
            None => skipped.extend(self.weights.names().filter(|name| is_predictor(name)).map(String::from)),
        }
        let is_wanted = |name: &str| are_same || !is_predictor(name);
        let weights = self.weights.filter(is_wanted);
        let wanted = Vec::from_iter(model.parameters().into_iter().filter(|(name, _)| is_wanted(name)));
        weights.load_into(&Selection::from_iter(wanted.iter().cloned()))?;
        wanted.iter().try_for_each(|(name, _)| finite(&weights, name, &self.path).map(drop))?;
        if self.norms_lack_eps {
            torchvision::make_up_for_eps(&weights, &wanted)?;
        }
        Ok(skipped)
    }
}

fn finite(weights: &Weights, name: &str, path: &Path) -> Result<Vec<f32>> {
    let values = weights.floats(name)?;
    match values.iter().find(|value| !value.is_finite()) {
        Some(value) => {
            Err(Error::file(path, format!("`{name}` holds {value}: the file is damaged, or its training diverged")))
        }
        None => Ok(values),
    }
}
