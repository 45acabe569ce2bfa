//! A model as one file: its weights under torchvision's names, and what using them needs in the metadata.

mod torchvision;

use std::path::{Path, PathBuf};

use ebbtide_device::{Device, Error, Result};
use ebbtide_nn::{Init, Module, Selection, Weights, save_weights};
use ebbtide_vision_data::{COCO_DETECTIONS, Contrast, Resize, Tiling};
use serde_json::json;

use super::{
    MaskRcnn, MaskRcnnOptions,
    framing::{IMAGENET_MEAN, IMAGENET_STD},
};
use crate::ops::boxes::MAX_KEPT;

const KIND: &str = "mask_rcnn";
/// The newest that this ebbtide reads. A file gets the oldest that describes it, so that older readers still open it.
const VERSION: u32 = 2;
const MAX_CLASSES: usize = 10_000;
const MAX_CHANNELS: usize = 1024;
const LONGEST_SIDE: usize = 16_384;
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
        let MaskRcnnOptions { classes_with_background, backbone, channels, resize, most_detections, .. } = self.options;
        if classes.len() + 1 != classes_with_background {
            let (given, expected) = (classes.len(), classes_with_background - 1);
            return Err(Error::file(path.as_ref(), format!("{given} names were given for {expected} classes")));
        }
        let mut metadata = vec![
            ("model", KIND.to_owned()),
            ("model_version", version(&self.options).to_string()),
            ("classes", json!(classes).to_string()),
            ("backbone", backbone.name()),
            ("channels", channels.to_string()),
            ("min_size", resize.shorter.to_string()),
            ("max_size", resize.longest.to_string()),
            ("image_mean", format!("{IMAGENET_MEAN:?}")),
            ("image_std", format!("{IMAGENET_STD:?}")),
        ];
        metadata.extend((most_detections > COCO_DETECTIONS).then(|| ("max_detections", most_detections.to_string())));
        let contrast = self.options.contrast;
        metadata.extend((contrast != Contrast::default()).then(|| ("contrast", json!(contrast).to_string())));
        metadata.extend(self.options.tiling.map(|tiling| ("tiling", json!(tiling).to_string())));
        metadata.extend(provenance.map(|note| ("provenance", note.to_owned())));
        save_weights(self, path, &Vec::from_iter(metadata.iter().map(|(key, value)| (*key, value.as_str()))))
    }

    /// Reads a file of [`save_model`](Self::save_model), or a state dict of torchvision's as safetensors or `.pth`.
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
        let mut file = ModelFile::open(path.as_ref())?;
        let (names, count) = (file.classes.take(), file.options.classes_with_background);
        let provenance = file.weights.metadata("provenance").map(String::from);
        let model = Self::new(adjust(file.options), &mut Init::new(device, 0));
        let (skipped, has_class_names) = (file.load_into(&model, &[])?, names.is_some());
        let classes = names.unwrap_or_else(|| (1..count).map(|label| format!("class {label}")).collect());
        let MaskRcnnOptions { contrast, most_detections, .. } = model.options;
        Ok(OpenedMaskRcnn { model, classes, has_class_names, skipped, contrast, most_detections, provenance })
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
        let skipped = file.load_into(&model, if same_classes { &[] } else { &PREDICTORS })?;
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
}

impl ModelFile {
    fn open(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { ebbtide_vision_data::hub::fetch(path)? } else { path.to_owned() };
        Self::describe(Weights::open(&path)?, &path).map_err(|cause| Error::file(&path, cause))
    }

    fn describe(weights: Weights, path: &Path) -> Result<Self, String> {
        let is_ours = weights.metadata("model") == Some(KIND);
        if is_ours {
            check_version(&weights)?;
        }
        let (weights, had_older_names) = torchvision::under_current_names(weights)?;
        let mut options = torchvision::architecture(&weights)?;
        let count = options.classes_with_background - 1;
        let classes = if is_ours {
            options.resize = preprocessing(&weights)?;
            options.tiling = tiling(&weights)?;
            options.contrast = contrast(&weights)?;
            options.most_detections = most_detections(&weights)?;
            Some(class_names(&weights, count)?)
        } else {
            Some(torchvision::coco_classes()).filter(|coco| coco.len() == count)
        };
        let norms_lack_eps = had_older_names && !is_ours && classes.is_some();
        Ok(Self { path: path.into(), weights, options, classes, norms_lack_eps })
    }

    /// Leaves out the tensors under these prefixes, and gives their names.
    fn load_into(self, model: &MaskRcnn, left_out: &[&str]) -> Result<Vec<String>> {
        let is_wanted = |name: &str| !left_out.iter().any(|prefix| name.starts_with(prefix));
        let skipped = self.weights.names().filter(|name| !is_wanted(name)).map(String::from).collect();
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

fn field<'a>(weights: &'a Weights, key: &str) -> Result<&'a str, String> {
    weights.metadata(key).ok_or_else(|| format!("its metadata lacks `{key}`"))
}

/// A reader of version 1 knows no tiles, and would shrink each photo whole.
fn version(options: &MaskRcnnOptions) -> u32 {
    if options.tiling.is_some() { 2 } else { 1 }
}

fn check_version(weights: &Weights) -> Result<(), String> {
    match field(weights, "model_version")?.parse() {
        Ok(1..=VERSION) => Ok(()),
        Ok(version) => {
            Err(format!("its model version is {version}, and this ebbtide reads 1 to {VERSION}: upgrade it"))
        }
        Err(_) => Err("its `model_version` is no number".into()),
    }
}

fn preprocessing(weights: &Weights) -> Result<Resize, String> {
    for (key, expected) in [("image_mean", IMAGENET_MEAN), ("image_std", IMAGENET_STD)] {
        if serde_json::from_str::<[f32; 3]>(field(weights, key)?).ok() != Some(expected) {
            return Err(format!("its `{key}` is not {expected:?}, the only one that this ebbtide applies"));
        }
    }
    let side = |key| {
        let side = field(weights, key)?.parse().ok().filter(|side| (1..=LONGEST_SIDE).contains(side));
        side.ok_or_else(|| format!("its `{key}` is no number from 1 to {LONGEST_SIDE}"))
    };
    Ok(Resize { shorter: side("min_size")?, longest: side("max_size")? })
}

fn tiling(weights: &Weights) -> Result<Option<Tiling>, String> {
    let Some(text) = weights.metadata("tiling") else { return Ok(None) };
    let tiling = serde_json::from_str::<Tiling>(text).map_err(|cause| cause.to_string());
    let checked = tiling.and_then(|tiling| tiling.check().map(|()| Some(tiling)));
    checked.map_err(|cause| format!("its `tiling` is wrong: {cause}"))
}

fn contrast(weights: &Weights) -> Result<Contrast, String> {
    let Some(text) = weights.metadata("contrast") else { return Ok(Contrast::default()) };
    serde_json::from_str(text).map_err(|cause| format!("its `contrast` is no rule that this ebbtide knows: {cause}"))
}

fn most_detections(weights: &Weights) -> Result<usize, String> {
    let Some(text) = weights.metadata("max_detections") else { return Ok(COCO_DETECTIONS) };
    let most = text.parse().ok().filter(|most| (1..=MAX_KEPT).contains(most));
    most.ok_or_else(|| format!("its `max_detections` is no number from 1 to {MAX_KEPT}"))
}

fn class_names(weights: &Weights, count: usize) -> Result<Vec<String>, String> {
    let names: Vec<String> = serde_json::from_str(field(weights, "classes")?)
        .map_err(|cause| format!("its `classes` are no JSON list of names: {cause}"))?;
    if names.len() != count {
        return Err(format!("it names {} classes, and its weights predict {count}", names.len()));
    }
    Ok(names)
}
