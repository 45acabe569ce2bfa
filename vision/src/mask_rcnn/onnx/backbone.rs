//! From the normalised image to the feature pyramid.

use super::{
    graph::Attribute::{Float, Ints, Text},
    layers::Layers,
    value::Value,
};
use crate::{
    Backbone,
    mobilenet::{Activation, RETURNED, strides_and_activations},
};

const BODY: &str = "backbone.body";

/// `[1, 3, H, W]`, with sides that are multiples of 32 → P2 to P6.
pub fn pyramid<'g>(layers: &Layers, backbone: Backbone, image: Value<'g>) -> Vec<Value<'g>> {
    image.graph.begin_stage("backbone");
    let maps = match backbone {
        Backbone::ResNet(_) => resnet(layers, image),
        Backbone::MobileNetV3 => mobilenet(layers, image),
    };

    image.graph.begin_stage("fpn");
    let (mut levels, mut coarser) = (Vec::new(), None);
    for (level, map) in maps.into_iter().enumerate().rev() {
        let lateral = layers.unit(map, &format!("backbone.fpn.inner_blocks.{level}"), 1);
        let merged = coarser.map_or(lateral, |coarser| lateral + doubled(coarser));
        levels.insert(0, layers.unit(merged, &format!("backbone.fpn.layer_blocks.{level}"), 1));
        coarser = Some(merged);
    }
    levels.push(halved(levels[3], 1));
    levels
}

fn resnet<'g>(layers: &Layers, image: Value<'g>) -> [Value<'g>; 4] {
    let pair = |x, block: &str, number: usize, stride| {
        layers.normed_conv(x, &format!("{block}.conv{number}"), &format!("{block}.bn{number}"), stride)
    };
    let mut x = halved(pair(image, BODY, 1, 2).relu(), 3);
    [1, 2, 3, 4].map(|stage| {
        for (index, block) in layers.numbered(&format!("{BODY}.layer{stage}"), "conv1").iter().enumerate() {
            let stride = if stage > 1 && index == 0 { 2 } else { 1 };
            let y = if layers.has(&format!("{block}.conv3")) {
                pair(pair(pair(x, block, 1, 1).relu(), block, 2, stride).relu(), block, 3, 1)
            } else {
                pair(pair(x, block, 1, stride).relu(), block, 2, 1)
            };
            let downsample = format!("{block}.downsample");
            let skip = if layers.has(&format!("{downsample}.0")) { layers.unit(x, &downsample, stride) } else { x };
            x = (y + skip).relu();
        }
        x
    })
}

fn mobilenet<'g>(layers: &Layers, image: Value<'g>) -> [Value<'g>; 4] {
    let mut maps = vec![image];
    for (index, (stride, activation)) in strides_and_activations().enumerate() {
        let (x, layer, stride) = (maps[index], format!("{BODY}.{index}"), stride as i64);
        let activation = match activation {
            Activation::Identity => "Identity",
            Activation::Relu => "Relu",
            Activation::Hardswish => "HardSwish",
        };
        maps.push(if layers.has(&format!("{layer}.0")) {
            layers.unit(x, &layer, stride).unary(activation)
        } else {
            inverted_residual(layers, x, &layer, stride, activation)
        });
    }
    RETURNED.map(|layer| maps[layer + 1])
}

fn inverted_residual<'g>(layers: &Layers, x: Value<'g>, layer: &str, stride: i64, activation: &str) -> Value<'g> {
    let step = |index: usize, part: &str| format!("{layer}.block.{index}{part}");
    let widens = !layers.is_depthwise(&step(0, ".0"));
    let wide = if widens { layers.unit(x, &step(0, ""), 1).unary(activation) } else { x };
    let mut next = usize::from(widens);
    let mut y = layers.unit(wide, &step(next, ""), stride).unary(activation);
    next += 1;
    if layers.has(&step(next, ".fc1")) {
        let squeezed = layers.conv(y.unary("GlobalAveragePool"), &step(next, ".fc1")).relu();
        y = y * layers.conv(squeezed, &step(next, ".fc2")).op("HardSigmoid", &[], &[("alpha", Float(1.0 / 6.0))]);
        next += 1;
    }
    let y = layers.unit(y, &step(next, ""), 1);
    let inputs = layers.shape(&step(0, ".0"))[usize::from(widens)];
    if stride == 1 && inputs == layers.shape(&step(next, ".0"))[0] { y + x } else { y }
}

/// By max pooling.
fn halved(map: Value<'_>, window: i64) -> Value<'_> {
    let attributes =
        [("kernel_shape", Ints(&[window; 2])), ("pads", Ints(&[window / 2; 4])), ("strides", Ints(&[2; 2]))];
    map.op("MaxPool", &[], &attributes)
}

/// By repeating each pixel.
fn doubled(map: Value<'_>) -> Value<'_> {
    let attributes = [
        ("mode", Text("nearest")),
        ("nearest_mode", Text("floor")),
        ("coordinate_transformation_mode", Text("asymmetric")),
    ];
    map.op("Resize", &[map.graph.skipped(), map.constant([1.0, 1.0, 2.0, 2.0])], &attributes)
}
