//! Multi-level RoIAlign, from ONNX's op for one level.

use super::{
    super::pyramid::SCALES,
    boxes::sides,
    graph::Attribute::{Float, Int, Text},
    schema::Element::I64,
    value::Value,
};
use crate::ops::features::min_area;

/// Pools each of the boxes `[R, 4]` from the level that suits its area, into `[R, C, size, size]`.
pub fn roi_align<'g>(pyramid: &[Value<'g>], boxes: Value<'g>, size: usize) -> Value<'g> {
    let sides = sides(boxes);
    let areas = sides.gather(1, 0) * sides.gather(1, 1);
    let passed = SCALES[1..].iter().map(|&scale| areas.binary("GreaterOrEqual", min_area(scale)).cast(I64));
    let levels = passed.reduce(|sum, passed| sum + passed).expect("there are several levels");

    let pool = |level: usize| {
        let rows = levels.binary("Equal", level as i64).unary("NonZero").gather(0, 0);
        let attributes = [
            ("coordinate_transformation_mode", Text("output_half_pixel")),
            ("output_height", Int(size as i64)),
            ("output_width", Int(size as i64)),
            ("sampling_ratio", Int(2)),
            ("spatial_scale", Float(SCALES[level])),
        ];
        // The last input is each box's image.
        (rows, pyramid[level].op("RoiAlign", &[boxes.gather(0, rows), rows.binary("Mul", 0)], &attributes))
    };
    let (rows, pooled): (Vec<_>, Vec<_>) = (0..SCALES.len()).map(pool).unzip();
    // The levels have shuffled the boxes, and this is the inverse.
    let rows = Value::concat(0, &rows);
    let places = rows.op("ScatterElements", &[rows, rows.length(0).count_up()], &[]);
    Value::concat(0, &pooled).gather(0, places)
}
