//! Curves and bars, as SVG. The viewer brings the font.

use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::{Score, Step};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

const FONT: &str = "sans-serif";
const BLUE: RGBColor = RGBColor(0, 114, 178);
const ORANGE: RGBColor = RGBColor(213, 94, 0);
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
    let (left, top, row, full) = (260, 64, 34, 420);
    svg([left + full + 80, top + row * classes.len() as i32 + 12], |area| {
        let font = |size: i32, side| TextStyle::from((FONT, size)).pos(Pos::new(side, VPos::Center));
        area.draw_text(&format!("AP by class at step {}", score.step), &font(20, HPos::Left), (left, 20))?;
        for (at, (kind, colour)) in (0..).zip([("box", BLUE), ("mask", ORANGE)]) {
            area.draw(&Rectangle::new([(left + 70 * at, 40), (left + 70 * at + 12, 52)], colour.filled()))?;
            area.draw_text(kind, &font(15, HPos::Left), (left + 70 * at + 18, 46))?;
        }
        for (y, (name, aps)) in (top..).step_by(row as usize).zip(score.by_class(classes)) {
            area.draw_text(&label(name), &font(15, HPos::Right), (left - 10, y + 13))?;
            for ((y, ap), colour) in [y, y + 14].into_iter().zip(aps).zip([BLUE, ORANGE]) {
                let end = left + (ap.unwrap_or_default() * f64::from(full)).round() as i32;
                area.draw(&Rectangle::new([(left, y), (left + full, y + 12)], BLACK.mix(0.05).filled()))?;
                area.draw(&Rectangle::new([(left, y), (end, y + 12)], colour.filled()))?;
                let figure = ap.map_or("no objects".into(), |ap| format!("{ap:.3}"));
                area.draw_text(&figure, &font(13, HPos::Left), (end + 6, y + 6))?;
            }
        }
        Ok(())
    })
}

/// The back end escapes markup, but XML has no way at all to hold some characters.
fn label(name: &str) -> String {
    let is_unfit = |char: char| char.is_control() || matches!(char, '\u{fffe}' | '\u{ffff}');
    let start = name.chars().take(MAX_NAME_CHARS).map(|char| if is_unfit(char) { '\u{fffd}' } else { char });
    start.chain(name.chars().nth(MAX_NAME_CHARS).map(|_| '…')).collect()
}

fn panels(curves: Vec<(&str, Vec<(f64, f64)>)>, columns: usize) -> String {
    let rows = curves.len().div_ceil(columns);
    svg([400 * columns as i32, 280 * rows as i32], |area| {
        let areas = area.split_evenly((rows, columns));
        areas.iter().zip(&curves).try_for_each(|(area, (title, points))| panel(area, title, points))
    })
}

fn panel(area: &Area<'_>, title: &str, points: &[(f64, f64)]) -> Drawn {
    let (last, highest) = points.iter().fold((1.0, 0.01), |(last, top), &(x, y)| (x.max(last), y.max(top)));
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT, 20))
        .margin(14)
        .x_label_area_size(36)
        .y_label_area_size(48)
        .build_cartesian_2d(0.0..last * 1.02, 0.0..highest * 1.05)?;
    chart
        .configure_mesh()
        .x_desc("step")
        .x_labels((last as usize + 1).min(7))
        .y_labels(7)
        .x_label_formatter(&|step| format!("{step:.0}"))
        .y_label_formatter(&|&value| if value < 1e4 { format!("{}", value as f32) } else { format!("{value:.1e}") })
        .label_style((FONT, 14))
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .draw()?;
    chart.draw_series(LineSeries::new(points.iter().copied(), BLUE.stroke_width(2)))?;
    if points.len() <= MAX_MARKED {
        chart.draw_series(points.iter().map(|&point| Circle::new(point, 3, BLUE.filled())))?;
    }
    Ok(())
}

fn svg([width, height]: [i32; 2], draw: impl FnOnce(&Area<'_>) -> Drawn) -> String {
    let mut text = String::new();
    let area = SVGBackend::with_string(&mut text, (width as u32, height as u32)).into_drawing_area();
    area.fill(&WHITE).and_then(|()| draw(&area)).and_then(|()| area.present()).expect("a string takes any drawing");
    drop(area);
    text
}
