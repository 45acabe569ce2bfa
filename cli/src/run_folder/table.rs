//! AP by class, as CSV.

use super::Score;

pub fn by_class(score: &Score, classes: &[String]) -> String {
    let row = |(name, aps): (&str, [Option<f64>; 2])| {
        let [boxes, masks] = aps.map(|ap| ap.map(|ap| format!("{ap:.4}")).unwrap_or_default());
        format!("{},{boxes},{masks}\n", text_cell(name))
    };
    "class,box_ap,mask_ap\n".to_owned() + &score.by_class(classes).map(row).collect::<String>()
}

/// A spreadsheet runs a cell that starts like a formula, quoted or not, unless an apostrophe comes first.
fn text_cell(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("\"{guard}{}\"", text.replace('"', "\"\""))
}
