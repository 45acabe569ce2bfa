//! The whole model as an ONNX graph, which computes what `detect` does for one image, in `f32`.

mod backbone;
mod boxes;
mod framing;
mod graph;
mod heads;
mod layers;
mod paste;
mod roi_align;
mod schema;
mod value;

use std::path::Path;

use ebbtide_device::{AtomicFile, Error, Result};
use framing::Framing;
use graph::{
    Axis::{Fixed, Named},
    Graph, Port,
};
use heads::Heads;
use layers::Layers;
use prost::Message;
use schema::{
    Element::{Bool, F32, I64, U8},
    GraphProto, ModelProto, OperatorSetIdProto, StringStringEntryProto,
};
use serde_json::json;

use super::{MaskRcnn, MaskRcnnOptions, mask_head::MASK_SIDE};

/// The first whose `RoiAlign` can say that it is not aligned, and the version of the format that came with it.
const OPSET: i64 = 16;
const IR_VERSION: i64 = 8;
/// Of the inputs, the outputs and the metadata.
const EXPORT_VERSION: u32 = 1;
/// Protobuf's readers take no longer message.
const MAX_BYTES: usize = i32::MAX as usize;

impl MaskRcnn {
    /// Writes the whole model as one ONNX file, with its resizing, its least score and its cap on detections. The file
    /// appears whole or not at all.
    ///
    /// Its input is `image`: RGB as `u8 [H, W, 3]`, of any size. Its outputs are `boxes [N, 4]`, `labels [N]`,
    /// `scores [N]` and `masks [N, 28, 28]`, which are those of a [`Detection`](ebbtide_vision_data::Detection). A model
    /// with a [tiling](Self::tiling) takes one tile of the scaled photo, and does not resize it.
    ///
    /// ```no_run
    /// # use ebbtide_vision::MaskRcnn;
    /// # let device = ebbtide_device::Device::dry();
    /// let opened = MaskRcnn::open("model.safetensors", &device, |options| options.min_score(0.5))?;
    /// opened.model.save_onnx("model.onnx", &opened.classes)?;
    /// # Ok::<(), ebbtide_device::Error>(())
    /// ```
    pub fn save_onnx(&self, path: impl AsRef<Path>, classes: &[String]) -> Result<()> {
        self.write_onnx(path.as_ref(), classes, false)
    }

    /// Like [`save_onnx`](Self::save_onnx), with a fifth output: `full_masks`, `bool [N, H, W]`. Running that file takes
    /// five bytes for each object and each pixel of the photo.
    pub fn save_onnx_with_full_masks(&self, path: impl AsRef<Path>, classes: &[String]) -> Result<()> {
        self.write_onnx(path.as_ref(), classes, true)
    }

    fn write_onnx(&self, path: &Path, classes: &[String], has_full_masks: bool) -> Result<()> {
        let (given, expected) = (classes.len(), self.options.classes_with_background - 1);
        if given != expected {
            return Err(Error::file(path, format!("{given} names were given for {expected} classes")));
        }
        let layers = Layers::of(self)?;
        let graph = build(&layers, &self.options, has_full_masks);
        layers.check_all_used()?;
        let model = ModelProto {
            ir_version: IR_VERSION,
            producer_name: "ebbtide".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph,
            opset_import: vec![OperatorSetIdProto { domain: String::new(), version: OPSET }],
            metadata_props: metadata(&self.options, classes),
        };
        if model.encoded_len() > MAX_BYTES {
            return Err(Error::file(path, "the model is over 2 GiB, the most that an ONNX file holds"));
        }
        AtomicFile::write(path, &model.encode_to_vec()).map_err(|cause| Error::file(path, cause))
    }
}

fn build(layers: &Layers, options: &MaskRcnnOptions, has_full_masks: bool) -> GraphProto {
    let graph = Graph::default();
    let [count, height, width] = ["detections", "height", "width"].map(Named);
    let doc = if options.tiling.is_some() { "One tile of the scaled photo, in RGB" } else { "One photo, in RGB" };
    let photo = graph.input(Port { name: "image", element: U8, axes: &[height, width, Fixed(3)], doc });

    let framing = Framing::new(photo, options);
    let pyramid = backbone::pyramid(layers, options.backbone, framing.image);
    let heads = Heads { layers, options, framing: &framing, pyramid };
    let (found, labels) = heads.classify(heads.propose());
    let masks = heads.segment(found.boxes, labels);

    graph.begin_stage("outputs");
    let boxes = framing.to_original(found.boxes);
    let output = |name, element, axes: &[_], doc, value| graph.output(Port { name, element, axes, doc }, value);
    output("boxes", F32, &[count, Fixed(4)], "x1, y1, x2, y2 in the image's own pixels", boxes);
    output("labels", I64, &[count], "Label n is entry n - 1 of the metadata's classes", labels);
    output("scores", F32, &[count], "From 0 to 1, the best first", found.scores);
    output("masks", F32, &[count, Fixed(MASK_SIDE), Fixed(MASK_SIDE)], "Probabilities that cover each box", masks);
    if has_full_masks {
        let pasted = paste::paste(masks, boxes, framing.original);
        output("full_masks", Bool, &[count, height, width], "Each object's pixels", pasted);
    }
    graph.finish("mask_rcnn")
}

/// Every value is JSON.
fn metadata(options: &MaskRcnnOptions, classes: &[String]) -> Vec<StringStringEntryProto> {
    let mut entries = vec![
        ("export_version", EXPORT_VERSION.to_string()),
        ("classes", json!(classes).to_string()),
        ("contrast", json!(options.contrast).to_string()),
        ("tiling", json!(options.tiling).to_string()),
        ("min_score", options.min_score.to_string()),
        ("max_detections", options.most_detections.to_string()),
    ];
    if options.tiling.is_none() {
        let resize = options.resize;
        entries.extend([("min_size", resize.shorter.to_string()), ("max_size", resize.longest.to_string())]);
    }
    entries.into_iter().map(|(key, value)| StringStringEntryProto { key: key.into(), value }).collect()
}
