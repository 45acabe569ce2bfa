//! COCO's figures as JSON and as tables.

use ebbtide::vision::data::{Scores, Tiling};
use serde::Serialize;

use super::photos::Scored;
use crate::data_table::table;

/// What pycocotools gives for a figure that has no objects to go by.
const UNDEFINED: f64 = -1.0;

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    scored: Scored,
    images: usize,
    /// In a photo, or in each tile.
    max_detections: usize,
    tiling: Option<Tiling>,
    box_ap: f64,
    mask_ap: f64,
    box_stats: [f64; 12],
    mask_stats: [f64; 12],
    by_class: Vec<Class>,
}

#[derive(Serialize)]
struct Class {
    name: String,
    objects: usize,
    box_ap: Option<f64>,
    box_ap50: Option<f64>,
    mask_ap: Option<f64>,
    mask_ap50: Option<f64>,
}

impl Report {
    pub fn new(scores: &Scores, scored: Scored, max_detections: usize, tiling: Option<Tiling>) -> Self {
        let [box_stats, mask_stats] = [scores.box_stats, scores.mask_stats]
            .map(|stats| stats.map(|figure| if figure.is_nan() { UNDEFINED } else { figure }));
        let class = |at: usize| Class {
            name: scores.classes[at].clone(),
            objects: scores.objects_by_class[at],
            box_ap: scores.box_ap_by_class[at],
            box_ap50: scores.box_ap50_by_class[at],
            mask_ap: scores.mask_ap_by_class[at],
            mask_ap50: scores.mask_ap50_by_class[at],
        };
        let by_class = (0..scores.classes.len()).map(class).filter(|class| class.objects > 0).collect();
        let (box_ap, mask_ap) = (box_stats[0], mask_stats[0]);
        Self { scored, images: scores.images, max_detections, tiling, box_ap, mask_ap, box_stats, mask_stats, by_class }
    }

    pub fn text(&self) -> String {
        let [one, ten, all] = [1, 10, usize::MAX].map(|cap| match self.tiling {
            Some(_) if cap == usize::MAX => "AR, all".into(),
            Some(_) => format!("AR, best {cap}"),
            None => format!("AR, best {}", cap.min(self.max_detections)),
        });
        let precisions = ["AP", "AP50", "AP75", "AP, small", "AP, medium", "AP, large"];
        let names = precisions.into_iter().chain([&*one, &ten, &all, "AR, small", "AR, medium", "AR, large"]);
        let figures = names.zip(self.box_stats).zip(self.mask_stats);
        let figures = figures.map(|((name, of_boxes), of_masks)| [name.into(), shown(of_boxes), shown(of_masks)]);
        let classes = self.by_class.iter().map(|class| {
            let [a, b, c, d] = [class.box_ap, class.box_ap50, class.mask_ap, class.mask_ap50].map(shown);
            [class.name.clone(), class.objects.to_string(), a, b, c, d]
        });
        let classes = table(["class", "objects", "box AP", "box AP50", "mask AP", "mask AP50"], classes);
        format!("{classes}\n{}", table([&format!("photos: {}", self.images), "boxes", "masks"], figures))
    }
}

fn shown(figure: impl Into<Option<f64>>) -> String {
    figure.into().filter(|&figure| figure != UNDEFINED).map_or("-".into(), |figure| format!("{figure:.3}"))
}
