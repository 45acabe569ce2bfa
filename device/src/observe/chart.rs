//! Timelines as stacked areas, in SVG.

use svg::{
    Document, Node,
    node::element::{Line, Polygon, Rectangle, Text},
};

use super::{Category, Timeline, TimelinePoint};

const PANEL: [f64; 2] = [290.0, 230.0];
const LEFT: f64 = 64.0;
const TOP: f64 = 50.0;
const GAP: f64 = 22.0;
const LEGEND_ENTRY: f64 = 132.0;
/// In the order of `Category::ALL`. They stay apart for colour-blind readers.
const COLOURS: [&str; 7] = ["#555555", "#aaaaaa", "#d55e00", "#0072b2", "#56b4e9", "#e6b800", "#cc79a7"];

pub(super) fn draw(titled: &[(&str, &Timeline)]) -> String {
    let largest = |of: fn(&Timeline) -> f64| titled.iter().map(|(_, timeline)| of(timeline)).fold(1e-9, f64::max);
    let max_ms = largest(|timeline| timeline.points.last().map_or(0.0, |point| point.ms));
    let max_bytes = largest(|timeline| timeline.at_peak.stats.on_device().0.max(1024) as f64) * 1.04;
    let (unit, unit_bytes) = [("GiB", 1 << 30), ("MiB", 1 << 20)]
        .into_iter()
        .find(|&(_, size)| max_bytes >= 2.0 * f64::from(size))
        .map_or(("KiB", 1024.0), |(unit, size)| (unit, f64::from(size)));

    let width = LEFT + titled.len().max(1) as f64 * (PANEL[0] + GAP);
    let (bottom, in_a_row) = (TOP + PANEL[1], ((width - LEFT) / LEGEND_ENTRY) as usize);
    let height = bottom + 50.0 + 20.0 * COLOURS.len().div_ceil(in_a_row) as f64;
    let y = |bytes: f64| bottom - bytes / max_bytes * PANEL[1];
    let mut chart = Document::new().set("viewBox", (0, 0, width, height)).set("font-family", "sans-serif");
    chart.assign("font-size", 12);
    chart.append(Rectangle::new().set("width", width).set("height", height).set("fill", "white"));

    for tick in ticks(max_bytes / unit_bytes) {
        let at = y(tick * unit_bytes);
        chart.append(
            Line::new().set("x1", LEFT).set("x2", width - GAP).set("y1", at).set("y2", at).set("stroke", "#ddd"),
        );
        chart.append(label(format!("{tick} {unit}"), LEFT - 6.0, at + 4.0, "end"));
    }
    for (panel, (title, timeline)) in titled.iter().enumerate() {
        let left = LEFT + panel as f64 * (PANEL[0] + GAP);
        let x = |ms: f64| left + ms / max_ms * PANEL[0];
        let columns = columns(&timeline.points, max_ms / PANEL[0] / 2.0);
        for (layers, colour) in COLOURS.into_iter().enumerate().rev() {
            let (mut outline, mut from) = (format!("{left},{bottom}"), left);
            for &(ms, point) in &columns {
                let top = y(point.categories.values().take(layers + 1).map(|bytes| bytes.0 as f64).sum());
                outline += &format!(" {from:.1},{top:.1} {:.1},{top:.1}", x(ms));
                from = x(ms);
            }
            chart.append(Polygon::new().set("points", format!("{outline} {from:.1},{bottom}")).set("fill", colour));
        }
        for tick in ticks(max_ms) {
            chart.append(label(tick.to_string(), x(tick), bottom + 15.0, "middle"));
        }
        let (axis, note) = if timeline.predicted { ("estimated ms", ", predicted") } else { ("ms", "") };
        chart.append(label(axis.into(), left + PANEL[0] / 2.0, bottom + 30.0, "middle"));
        chart.append(label(title.to_string(), left, 20.0, "start").set("font-weight", "bold").set("font-size", 14));
        chart.append(label(
            format!("peak {} allocated{note}", timeline.at_peak.stats.on_device()),
            left,
            37.0,
            "start",
        ));
        if let Some(on_host) = timeline.points.iter().map(|point| point.on_host).max().filter(|most| most.0 > 0) {
            let text = format!("{on_host} on the host, {:.0} ms of waits", timeline.copy_wait_ms);
            chart.append(label(text, left, 50.0, "start"));
        }
    }
    for (index, (category, colour)) in Category::ALL.into_iter().zip(COLOURS).enumerate() {
        let (left, top) =
            (LEFT + (index % in_a_row) as f64 * LEGEND_ENTRY, bottom + 44.0 + 20.0 * (index / in_a_row) as f64);
        chart.append(
            Rectangle::new().set("x", left).set("y", top).set("width", 12).set("height", 12).set("fill", colour),
        );
        chart.append(label(category.to_string(), left + 16.0, top + 10.0, "start"));
    }
    chart.to_string()
}

/// `Text` escapes markup. XML has no way to hold most control characters, or U+FFFE and U+FFFF.
fn label(text: String, x: f64, y: f64, anchor: &str) -> Text {
    let is_unwritable = |letter: char| letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}');
    Text::new(text.replace(is_unwritable, " ")).set("x", x).set("y", y).set("text-anchor", anchor)
}

/// The fullest point of each stretch of `ms`, with the stretch's end, so that the peak survives.
fn columns(points: &[TimelinePoint], ms: f64) -> Vec<(f64, &TimelinePoint)> {
    let allocated = |point: &&TimelinePoint| point.categories.values().map(|bytes| bytes.0).sum::<usize>();
    let stretches = points.chunk_by(|a, b| (a.ms / ms).ceil() == (b.ms / ms).ceil());
    stretches.filter_map(|stretch| Some((stretch.last()?.ms, stretch.iter().max_by_key(allocated)?))).collect()
}

/// A handful of round numbers from 0 to `most`.
fn ticks(most: f64) -> impl Iterator<Item = f64> {
    let magnitude = 10_f64.powf((most / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0].into_iter().find(|factor| most / (factor * magnitude) < 7.0).unwrap_or(10.0) * magnitude;
    (0..=(most / step) as usize).map(move |index| (index as f64 * step * 1e6).round() / 1e6)
}
