use std::{fs, path::PathBuf};

use clap::Args;
use ebbtide::{Error, Result, prelude::*, vision::MaskRcnn};

use crate::{
    choices::{detection_count, image_size},
    output::say,
    predict::{classes::ClassNames, score, tiles::TileChoice},
};

/// Writes a model as one ONNX file, with its resizing and its NMS
///
/// The file takes `image`: RGB as uint8 [height, width, 3], of any size. It gives `boxes` in the image's pixels,
/// `labels`, `scores`, and `masks` as 28x28 probabilities over each box. A model that was trained on tiles takes one
/// tile of the scaled photo. docs/export.md shows how to paste the masks, and how to tile.
#[derive(Args)]
pub struct Export {
    /// A model from `ebbtide train`, a Mask R-CNN state dict of torchvision's (safetensors or .pth), or `coco` for
    /// torchvision's published model
    #[arg(long, value_name = "FILE|coco")]
    weights: PathBuf,
    /// The file to write, such as model.onnx. One that exists is refused
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Replace an earlier .onnx file
    #[arg(long)]
    overwrite: bool,
    /// Keep the objects that score above this
    #[arg(long, value_name = "SCORE", default_value_t = 0.05, value_parser = score)]
    min_score: f32,
    /// The most objects in a photo or a tile [default: what suits the model's training data]
    #[arg(long, value_name = "N", value_parser = detection_count())]
    max_detections: Option<usize>,
    /// Take whole photos, and resize each one's shorter side to this [default: the model's own size or tiles, or 800]
    #[arg(long, value_parser = image_size())]
    size: Option<usize>,
    #[command(flatten)]
    tiles: TileChoice,
    #[command(flatten)]
    classes: ClassNames,
    /// Also give `full_masks`, pasted at the photo's size. Running it takes 5 bytes for each object and pixel
    #[arg(long)]
    full_masks: bool,
}

impl Export {
    pub fn run(&self) -> Result<()> {
        // First, since a path through a missing folder and `..` hides the file that it leads to.
        if let Some(folder) = self.out.parent() {
            fs::create_dir_all(folder)
                .map_err(|cause| Error::file(folder, format!("cannot make this folder: {cause}")))?;
        }
        self.check_out()?;
        let mut opened = MaskRcnn::open(&self.weights, &Device::cpu()?, |options| {
            let options = self.size.map_or(options, |size| options.size(size));
            self.max_detections.map_or(options, |most| options.most_detections(most)).min_score(self.min_score)
        })?;
        self.tiles.apply(&mut opened.model, self.size)?;
        let classes = &self.classes.of(&opened, &self.weights)?;
        if self.full_masks {
            opened.model.save_onnx_with_full_masks(&self.out, classes)?;
        } else {
            opened.model.save_onnx(&self.out, classes)?;
        }

        let (most, least) = (opened.most_detections, self.min_score);
        say!("wrote {}: it gives up to {most} objects that score above {least}", self.out.display());
        if opened.model.tiling().is_some() {
            say!(
                "it takes one tile of the scaled photo, and does not resize it; with --tile off it takes whole photos"
            );
        }
        Ok(())
    }

    fn check_out(&self) -> Result<()> {
        let Ok(real) = self.out.canonicalize() else { return Ok(()) };
        let refusal = if self.weights.canonicalize().is_ok_and(|weights| weights == real) {
            "this is the model that --weights names: choose another --out"
        } else if real.is_dir() {
            "this is a folder: --out names a file, such as model.onnx"
        } else if !self.out.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx")) {
            // Such as the weights that a folder or `coco` stands for.
            "it exists, and is no .onnx file: choose another --out"
        } else if !self.overwrite {
            "it exists: --overwrite replaces it"
        } else {
            return Ok(());
        };
        Err(Error::file(&self.out, refusal))
    }
}
