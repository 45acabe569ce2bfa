//! What an ONNX file holds. `scripts/compare_onnx.py` runs such files, and compares what they find.

#[path = "../src/mask_rcnn/onnx/schema.rs"]
#[allow(dead_code, reason = "it has what writing needs too")]
mod schema;

use std::{collections::HashSet, fs};

use ebbtide_autograd::Tensor;
use ebbtide_device::Device;
use ebbtide_nn::{
    Init, Module,
    lora::{self, LoraOptions},
};
use ebbtide_testing::{assert_values_close, cases};
use ebbtide_vision::{
    Backbone, Depth, MaskRcnn, MaskRcnnOptions, Variant,
    data::{Contrast, Tiling},
};
use prost::Message;
use schema::{Element, GraphProto, ModelProto, NodeProto, ValueInfoProto};
use serde_json::{Value, json};
use tempfile::tempdir;

fn main() {
    ebbtide_testing::run(cases![
        every_kind_of_model_gives_a_sound_graph_with_all_its_layers,
        the_input_and_outputs_have_their_documented_names_types_and_shapes,
        the_metadata_says_how_to_prepare_photos_and_to_read_labels,
        a_tile_is_not_resized,
        the_least_score_and_the_cap_reach_the_suppression,
        norms_are_folded_into_their_convolutions,
        what_cannot_be_exported_is_named_and_the_earlier_file_stays,
    ]);
}

fn small() -> MaskRcnnOptions {
    MaskRcnnOptions::new(2).backbone(Depth::ResNet18).channels(8).size(60)
}

fn classes() -> [String; 2] {
    ["a \"quoted\", name", "屋根"].map(String::from)
}

fn model(options: MaskRcnnOptions, device: &Device) -> MaskRcnn {
    MaskRcnn::new(options, &mut Init::new(device, 0))
}

fn export(model: &MaskRcnn) -> ModelProto {
    let folder = tempdir().unwrap();
    model.save_onnx(folder.path().join("model.onnx"), &classes()).unwrap();
    ModelProto::decode(&fs::read(folder.path().join("model.onnx")).unwrap()[..]).unwrap()
}

fn metadata(file: &ModelProto) -> Value {
    let entries = file.metadata_props.iter();
    Value::Object(entries.map(|entry| (entry.key.clone(), serde_json::from_str(&entry.value).unwrap())).collect())
}

fn nodes<'a>(graph: &'a GraphProto, op: &str) -> Vec<&'a NodeProto> {
    graph.node.iter().filter(|node| node.op_type == op).collect()
}

fn numbers<const N: usize, T>(graph: &GraphProto, name: &str, read: fn([u8; N]) -> T) -> Vec<T> {
    let tensor = graph.initializer.iter().find(|tensor| tensor.name == name).unwrap();
    tensor.raw_data.as_chunks().0.iter().copied().map(read).collect()
}

fn parameter(model: &MaskRcnn, name: &str) -> Vec<f32> {
    model.parameters().into_iter().find(|(own, _)| own == name).unwrap().1.tensor().to_vec().unwrap()
}

fn fill(model: &MaskRcnn, name: &str, value: f32) {
    let (_, param) = model.parameters().into_iter().find(|(own, _)| own == name).unwrap();
    let old = param.tensor();
    param.set(Tensor::from_slice(&vec![value; old.count()], old.shape(), old.device())).unwrap();
}

/// Each value is made once and before it is read, and each is read or is an output.
fn assert_sound(graph: &GraphProto) {
    let mut made = HashSet::from([graph.input[0].name.as_str()]);
    for tensor in &graph.initializer {
        let size = if tensor.data_type == Element::I64 as i32 { 8 } else { 4 };
        assert_eq!(tensor.raw_data.len() as i64, size * tensor.dims.iter().product::<i64>(), "{}", tensor.name);
        assert!(made.insert(&tensor.name), "{}", tensor.name);
    }
    for node in &graph.node {
        assert!(node.input.iter().all(|name| name.is_empty() || made.contains(name.as_str())), "{node:?}");
        assert!(node.output.iter().all(|name| made.insert(name)), "{node:?}");
    }
    let outputs = graph.output.iter().map(|output| &output.name);
    let read: HashSet<_> = graph.node.iter().flat_map(|node| &node.input).chain(outputs).collect();
    assert!(graph.node.iter().all(|node| node.output.iter().any(|name| read.contains(name))));
    assert!(graph.initializer.iter().all(|tensor| read.contains(&tensor.name)));
    assert_eq!(graph.node.iter().map(|node| &node.name).collect::<HashSet<_>>().len(), graph.node.len());
}

fn every_kind_of_model_gives_a_sound_graph_with_all_its_layers(device: &Device) {
    // The convolutions: the backbone's, 8 in the pyramid, 4 in the mask head, and the RPN's on each of 5 levels.
    for (options, convs, linears) in [
        (small(), 20 + 12 + 5 * 3, 4),
        (small().backbone(Depth::ResNet34).channels(24), 36 + 12 + 5 * 3, 4),
        (small().backbone(Depth::ResNet50).variant(Variant::V2), 53 + 12 + 5 * 4 + 4, 3),
        (small().backbone(Backbone::MobileNetV3), 62 + 12 + 5 * 3, 4),
    ] {
        let file = export(&model(options, device));
        assert_sound(&file.graph);
        let counts = ["Conv", "Gemm", "RoiAlign", "BatchNormalization"].map(|op| nodes(&file.graph, op).len());
        assert_eq!(counts, [convs, linears, 8, 0], "{options:?}");
        assert_eq!(Vec::from_iter(file.opset_import.iter().map(|set| (set.domain.as_str(), set.version))), [("", 16)]);
    }
}

fn the_input_and_outputs_have_their_documented_names_types_and_shapes(device: &Device) {
    let describe = |port: &ValueInfoProto| {
        let tensor = &port.kind.tensor_type;
        let axes = tensor.shape.dim.iter().map(|axis| axis.dim_param.clone().unwrap_or(axis.dim_value().to_string()));
        format!("{} {} {}", port.name, tensor.elem_type, Vec::from_iter(axes).join("x"))
    };
    let ports = |graph: &GraphProto| Vec::from_iter(graph.input.iter().chain(&graph.output).map(describe));
    // ONNX numbers f32 1, u8 2, i64 7 and bool 9.
    let expected = [
        "image 2 heightxwidthx3",
        "boxes 1 detectionsx4",
        "labels 7 detections",
        "scores 1 detections",
        "masks 1 detectionsx28x28",
        "full_masks 9 detectionsxheightxwidth",
    ];
    let (model, folder) = (model(small(), device), tempdir().unwrap());
    assert_eq!(ports(&export(&model).graph), expected[..5]);

    model.save_onnx_with_full_masks(folder.path().join("full.onnx"), &classes()).unwrap();
    let full = ModelProto::decode(&fs::read(folder.path().join("full.onnx")).unwrap()[..]).unwrap().graph;
    assert_sound(&full);
    assert_eq!(ports(&full), expected);
}

fn the_metadata_says_how_to_prepare_photos_and_to_read_labels(device: &Device) {
    let options = small().contrast(Contrast::Window { black: 0.0, white: 4095.0 }).min_score(0.3).most_detections(7);
    let expected = json!({
        "export_version": 1, "classes": classes(), "contrast": {"window": {"black": 0.0, "white": 4095.0}},
        "tiling": null, "min_size": 60, "max_size": 100, "min_score": 0.3, "max_detections": 7,
    });
    assert_eq!(metadata(&export(&model(options, device))), expected);
}

fn a_tile_is_not_resized(device: &Device) {
    let tiling = Tiling { scale: 0.5, side: 96, overlap: 32 };
    let [whole, tiled] = [None, Some(tiling)].map(|tiling| export(&model(small().tiling(tiling), device)));
    assert_sound(&tiled.graph);
    // Three are the pyramid's.
    assert_eq!([&whole, &tiled].map(|file| nodes(&file.graph, "Resize").len()), [4, 3]);
    assert_eq!(metadata(&tiled)["tiling"], json!({"scale": 0.5, "side": 96, "overlap": 32}));
    assert_eq!(metadata(&tiled).get("min_size"), None);
}

fn the_least_score_and_the_cap_reach_the_suppression(device: &Device) {
    for (cap, proposals) in [(7, 1000), (800, 1600), (4096, 4096)] {
        let graph = export(&model(small().min_score(0.3).most_detections(cap as usize), device)).graph;
        let steps = nodes(&graph, "NonMaxSuppression");
        let kept = Vec::from_iter(steps.iter().flat_map(|node| numbers(&graph, &node.input[2], i64::from_le_bytes)));
        assert_eq!(kept, [proposals, proposals, proposals, proposals, proposals, cap]);
        assert_eq!(numbers(&graph, &steps[5].input[4], f32::from_le_bytes), [0.3]);
    }
}

fn norms_are_folded_into_their_convolutions(device: &Device) {
    let model = model(small().variant(Variant::V2), device);
    let pairs = [["backbone.body.conv1", "backbone.body.bn1"], ["roi_heads.box_head.2.0", "roi_heads.box_head.2.1"]];
    for [_, norm] in pairs {
        // With its epsilon the deviation is 0.01, so the scale is 3.
        let fields = [("weight", 0.03), ("bias", 1.0), ("running_mean", 2.0), ("running_var", 9e-5)];
        fields.into_iter().for_each(|(field, value)| fill(&model, &format!("{norm}.{field}"), value));
    }
    let graph = export(&model).graph;
    for [conv, _] in pairs {
        let [weight, bias] =
            ["weight", "bias"].map(|field| numbers(&graph, &format!("{conv}.{field}"), f32::from_le_bytes));
        let expected = Vec::from_iter(parameter(&model, &format!("{conv}.weight")).iter().map(|value| 3.0 * value));
        assert_values_close(&weight, &expected, 1e-6);
        assert_values_close(&bias, &vec![-5.0; bias.len()], 1e-6);
    }
}

fn what_cannot_be_exported_is_named_and_the_earlier_file_stays(device: &Device) {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    fs::write(&path, "earlier").unwrap();
    let refused = |model: &MaskRcnn, classes: &[String], cause: &str| {
        let error = model.save_onnx(&path, classes).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!((fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"earlier".into(), 1));
    };
    refused(&model(small(), &Device::dry()), &classes(), "dry");
    let model = model(small(), device);
    refused(&model, &classes()[..1], "1 names were given for 2 classes");
    let error = model.save_onnx(folder.path().join("missing/model.onnx"), &classes()).unwrap_err();
    assert!(error.to_string().contains("missing/model.onnx"), "{error}");

    let name = "backbone.body.bn1.running_var";
    for value in [f32::NAN, f32::INFINITY, -1.0] {
        fill(&model, name, value);
        refused(&model, &classes(), &format!("`{name}` holds {value}"));
    }
    fill(&model, name, 1.0);

    lora::add(&model, &LoraOptions::new(2).targets(["fc7"]), &mut Init::new(device, 1)).unwrap();
    refused(&model, &classes(), "`roi_heads.box_head.fc7.lora_A.weight` has no place in the ONNX graph");
    lora::merge(&model).unwrap();
    assert_sound(&export(&model).graph);
}
