//! A model as one file: its weights under torchvision's names, and what using them needs in the metadata.

mod coco;
mod metadata;
mod torchvision;

use std::path::{Path, PathBuf};

use ebbtide_device::{Device, Error, Result};
use ebbtide_nn::{Init, Module, Selection, Weights, save_weights};
use ebbtide_vision_data::Contrast;

use super::{MaskRcnn, MaskRcnnOptions};

const MAX_CLASSES: usize = 10_000;
const MAX_CHANNELS: usize = 1024;
/// The layers whose shapes follow the number of classes.
const PREDICTORS: [&str; 2] = ["roi_heads.box_predictor.", "roi_heads.mask_predictor.mask_fcn_logits."];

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
        ModelFile::open(path.as_ref())?.into_model(device, adjust)
    }

    /// What `open` does with a published model once it is in the cache, for a file with the same shapes.
    #[doc(hidden)]
    pub fn open_as_published(path: &Path, device: &Device) -> Result<OpenedMaskRcnn> {
        ModelFile::read(path)?.without_unused_ids().into_model(device, |options| options)
    }

    /// Takes the weights of a saved model of the same shapes, a tensor at a time, so the device never holds both sets.
    /// An error leaves them mixed.
    #[doc(hidden)]
    pub fn reload(&mut self, path: &Path) -> Result<()> {
        let weights = Weights::open(path)?;
        self.parameters().into_iter().try_for_each(|named| weights.load_part_into(&Selection::from_iter([named])))
    }

    /// Like [`open`](Self::open), to train on `classes`. If the file has other classes, the layers that predict them
    /// start anew from `init`, and `skipped` names their tensors. Unnamed classes count as the same if their number is.
    pub fn open_to_fine_tune(
        path: impl AsRef<Path>,
        classes: &[String],
        init: &mut Init,
        adjust: impl FnOnce(MaskRcnnOptions) -> MaskRcnnOptions,
    ) -> Result<OpenedMaskRcnn> {
        if !(1..=MAX_CLASSES).contains(&classes.len()) {
            return Err(Error::invalid(format!("a model has 1 to {MAX_CLASSES} classes, not {}", classes.len())));
        }
        let file = ModelFile::open(path.as_ref())?;
        let options = MaskRcnnOptions { classes_with_background: classes.len() + 1, ..file.options };
        let same_classes = options == file.options && file.classes.as_ref().is_none_or(|names| names == classes);
        let model = Self::new(adjust(options), init);
        let skipped = file.load_into(&model, same_classes)?;
        let (classes, MaskRcnnOptions { contrast, most_detections, .. }) = (classes.to_vec(), model.options);
        Ok(OpenedMaskRcnn {
            model,
            classes,
            has_class_names: true,
            skipped,
            contrast,
            most_detections,
            provenance: None,
        })
    }
}

struct ModelFile {
    path: PathBuf,
    /// Under the model's own names.
    weights: Weights,
    options: MaskRcnnOptions,
    classes: Option<Vec<String>>,
    norms_lack_eps: bool,
    /// Whether its predictors also have rows for the ids that COCO does not use, which `options` and `classes` lack.
    has_unused_rows: bool,
}

impl ModelFile {
    fn open(name_or_path: &Path) -> Result<Self> {
        match coco::fetch(name_or_path)? {
            Some(published) => Ok(Self::read(&published)?.without_unused_ids()),
            None => Self::read(name_or_path),
        }
    }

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
        Ok(Self { path: path.into(), weights, options, classes, norms_lack_eps, has_unused_rows: false })
    }

    /// Only for a published file: in any other, those outputs may be classes of its owner's.
    fn without_unused_ids(self) -> Self {
        let classes = coco::classes();
        let options = MaskRcnnOptions { classes_with_background: classes.len() + 1, ..self.options };
        Self { options, classes: Some(classes), has_unused_rows: true, ..self }
    }

    fn into_model(
        mut self,
        device: &Device,
        adjust: impl FnOnce(MaskRcnnOptions) -> MaskRcnnOptions,
    ) -> Result<OpenedMaskRcnn> {
        let (names, count) = (self.classes.take(), self.options.classes_with_background);
        let provenance = self.weights.metadata("provenance").map(String::from);
        let model = MaskRcnn::new(adjust(self.options), &mut Init::new(device, 0));
        let (skipped, has_class_names) = (self.load_into(&model, true)?, names.is_some());
        let classes = names.unwrap_or_else(|| (1..count).map(|label| format!("class {label}")).collect());
        let MaskRcnnOptions { contrast, most_detections, .. } = model.options;
        Ok(OpenedMaskRcnn { model, classes, has_class_names, skipped, contrast, most_detections, provenance })
    }

    /// Gives the names of the tensors that it leaves out.
    fn load_into(self, model: &MaskRcnn, with_predictors: bool) -> Result<Vec<String>> {
        let is_predictor = |name: &str| PREDICTORS.iter().any(|prefix| name.starts_with(prefix));
        let skipped = self.weights.names().filter(|name| !with_predictors && is_predictor(name));
        let skipped = skipped.map(String::from).collect();
        if with_predictors && self.has_unused_rows {
            let mut predictors = model.parameters().into_iter().filter(|(name, _)| is_predictor(name));
            predictors.try_for_each(|(name, param)| coco::load_used_rows(&self.weights, &name, &param))?;
        }
        let is_wanted = |name: &str| !is_predictor(name) || (with_predictors && !self.has_unused_rows);
        let weights = self.weights.filter(is_wanted);
        let wanted = Vec::from_iter(model.parameters().into_iter().filter(|(name, _)| is_wanted(name)));
        weights.load_into(&Selection::from_iter(wanted.iter().cloned()))?;
        for (name, _) in &wanted {
            if let Some(value) = weights.floats(name)?.into_iter().find(|value| !value.is_finite()) {
                let cause = format!("`{name}` holds {value}: the file is damaged, or its training diverged");
                return Err(Error::file(&self.path, cause));
            }
        }
        if self.norms_lack_eps {
            torchvision::make_up_for_eps(&weights, &wanted)?;
        }
        Ok(skipped)
    }
}
