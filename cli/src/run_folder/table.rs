//! AP by class, as CSV.

use ebbtide::vision::data::write::as_text;

use super::Score;

pub fn by_class(score: &Score, classes: &[String]) -> String {
    let row = |(name, aps): (&str, [Option<f64>; 2])| {
        let [boxes, masks] = aps.map(|ap| ap.map(|ap| format!("{ap:.4}")).unwrap_or_default());
        format!("{},{boxes},{masks}\n", text_cell(name))
    };
    "class,box_ap,mask_ap\n".to_owned() + &score.by_class(classes).map(row).collect::<String>()
}

fn text_cell(text: &str) -> String {
    format!("\"{}\"", as_text(text).replace('"', "\"\""))
}
