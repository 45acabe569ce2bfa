//! Curves and bars, as SVG. The viewer brings the font.

use svg::{
    Document, Node,
    node::element::{Circle, Group, Line, Polyline, Rectangle, Text},
};

use super::{Score, Step};

const BLUE: &str = "#0072b2";
const ORANGE: &str = "#d55e00";
const PANEL: [f64; 2] = [400.0, 280.0];
/// The left, top, right and bottom of a curve within its panel.
const PLOT_AREA: [f64; 4] = [62.0, 40.0, 380.0, 232.0];
/// A longer curve shows the means of neighbouring steps.
const MAX_POINTS: usize = 300;
/// A shorter curve marks its points, so that even one shows.
const MAX_MARKED: usize = 30;
const MAX_NAME_CHARS: usize = 28;

/// The total and each part.
pub fn losses(steps: &[&Step]) -> String {
    let curve = |value: &dyn Fn(&Step) -> f32| {
        let mean = |steps: &[&Step]| {
            let sum = |part: &dyn Fn(&Step) -> f64| steps.iter().map(|step| part(step)).sum::<f64>();
            (sum(&|step| step.step as f64) / steps.len() as f64, sum(&|step| value(step).into()) / steps.len() as f64)
        };
        steps.chunks(steps.len().div_ceil(MAX_POINTS).max(1)).map(mean).collect()
    };
    let names = steps.first().into_iter().flat_map(|step| step.losses.keys());
    let parts = names.map(|name| (name.as_str(), curve(&|step| step.losses.get(name).copied().unwrap_or_default())));
    panels([("total loss", curve(&|step| step.loss))].into_iter().chain(parts).collect(), 3)
}

pub fn scores(scores: &[&Score]) -> String {
    let curve = |at: usize| scores.iter().filter_map(|score| Some((score.step as f64, score.named()[at].1?))).collect();
    let titles = ["box AP", "mask AP", "box AP50", "mask AP50"];
    panels(titles.into_iter().enumerate().map(|(at, title)| (title, curve(at))).collect(), 2)
}

/// Two bars for each class. Their full length is an AP of 1.
pub fn by_class(score: &Score, classes: &[String]) -> String {
    let (left, top, row, full) = (260.0, 64.0, 34.0, 420.0);
    let bar = |x: f64, y: f64, width: f64, colour: &str| {
        Rectangle::new().set("x", x).set("y", y).set("width", width).set("height", 12).set("fill", colour)
    };
    let mut chart = document(left + full + 80.0, top + row * classes.len() as f64 + 12.0);
    chart.append(text(&format!("AP by class at step {}", score.step), left, 26.0, "start").set("font-size", 16));
    for (x, kind, colour) in [(left, "box", BLUE), (left + 70.0, "mask", ORANGE)] {
        chart.append(bar(x, 40.0, 12.0, colour));
        chart.append(text(kind, x + 18.0, 50.0, "start"));
    }
    for (index, (name, aps)) in score.by_class(classes).enumerate() {
        let y = top + row * index as f64;
        chart.append(text(&shortened(name), left - 10.0, y + 17.0, "end"));
        for ((y, ap), colour) in [y, y + 14.0].into_iter().zip(aps).zip([BLUE, ORANGE]) {
            let length = (ap.unwrap_or_default() * full).round();
            chart.append(bar(left, y, full, "#f2f2f2"));
            chart.append(bar(left, y, length, colour));
            let figure = ap.map_or("no objects".into(), |ap| format!("{ap:.3}"));
            chart.append(text(&figure, left + length + 6.0, y + 10.0, "start").set("font-size", 11));
        }
    }
    chart.to_string()
}

fn shortened(name: &str) -> String {
    name.chars().take(MAX_NAME_CHARS).chain(name.chars().nth(MAX_NAME_CHARS).map(|_| '…')).collect()
}

fn panels(curves: Vec<(&str, Vec<(f64, f64)>)>, columns: usize) -> String {
    let mut chart = document(PANEL[0] * columns as f64, PANEL[1] * curves.len().div_ceil(columns) as f64);
    for (index, (title, points)) in curves.iter().enumerate() {
        let (x, y) = (PANEL[0] * (index % columns) as f64, PANEL[1] * (index / columns) as f64);
        chart.append(panel(title, points).set("transform", format!("translate({x} {y})")));
    }
    chart.to_string()
}

fn panel(title: &str, points: &[(f64, f64)]) -> Group {
    let [left, top, right, bottom] = PLOT_AREA;
    let (last, highest) = points.iter().fold((1.0, 0.01), |(last, top), &(x, y)| (x.max(last), y.max(top)));
    let (max_step, max_value) = (last * 1.02, highest * 1.05);
    let x = |step: f64| (left + step / max_step * (right - left)) as f32;
    let y = |value: f64| (bottom - value / max_value * (bottom - top)) as f32;
    let line = |[x1, y1, x2, y2]: [f32; 4], is_axis: bool| {
        let colour = if is_axis { "black" } else { "#e5e5e5" };
        Line::new().set("x1", x1).set("y1", y1).set("x2", x2).set("y2", y2).set("stroke", colour)
    };

    let middle = (left + right) / 2.0;
    let mut panel = Group::new().add(text(title, middle, top - 12.0, "middle").set("font-size", 16));
    panel.append(text("step", middle, bottom + 32.0, "middle"));
    for step in ticks(max_step, 1.0) {
        panel.append(line([x(step), y(0.0), x(step), y(max_value)], step == 0.0));
        panel.append(text(&format!("{step:.0}"), x(step).into(), bottom + 16.0, "middle"));
    }
    for value in ticks(max_value, 0.0) {
        let figure = if value < 1e4 { format!("{}", value as f32) } else { format!("{value:.1e}") };
        panel.append(line([x(0.0), y(value), x(max_step), y(value)], value == 0.0));
        panel.append(text(&figure, left - 6.0, f64::from(y(value)) + 4.0, "end"));
    }
    let corners = Vec::from_iter(points.iter().map(|&(step, value)| format!("{:.1},{:.1}", x(step), y(value))));
    let curve = Polyline::new().set("points", corners.join(" ")).set("fill", "none");
    panel.append(curve.set("stroke", BLUE).set("stroke-width", 2).set("stroke-linejoin", "round"));
    if points.len() <= MAX_MARKED {
        for &(step, value) in points {
            panel.append(Circle::new().set("cx", x(step)).set("cy", y(value)).set("r", 3).set("fill", BLUE));
        }
    }
    panel
}

/// Up to seven round numbers from 0 to `end`, at least `min_gap` apart.
fn ticks(end: f64, min_gap: f64) -> impl Iterator<Item = f64> {
    let power = 10_f64.powf((end / 7.0).log10().floor());
    let gap = [1.0, 2.0, 5.0].map(|factor| factor * power).into_iter().find(|gap| end / gap < 7.0);
    let gap = gap.unwrap_or(10.0 * power).max(min_gap);
    (0..=(end / gap) as usize).map(move |index| index as f64 * gap)
}

fn document(width: f64, height: f64) -> Document {
    let background = Rectangle::new().set("width", width).set("height", height).set("fill", "white");
    let document = Document::new().set("width", width).set("height", height).set("viewBox", (0, 0, width, height));
    document.set("font-family", "sans-serif").set("font-size", 12).add(background)
}

/// `Text` escapes markup, but XML has no way at all to hold some characters.
fn text(content: &str, x: f64, y: f64, anchor: &str) -> Text {
    let is_unwritable = |char: char| char.is_control() || matches!(char, '\u{fffe}' | '\u{ffff}');
    Text::new(content.replace(is_unwritable, "\u{fffd}")).set("x", x).set("y", y).set("text-anchor", anchor)
}
