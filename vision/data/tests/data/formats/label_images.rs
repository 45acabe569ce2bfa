use std::io::Cursor;

use ebbtide_vision_data::Dataset;
use image::ImageFormat;
use tiff::encoder::colortype::{ColorType, Gray8, Gray16, Gray32, Gray32Float, GrayI32, GrayI64, RGB8};
use tiff::encoder::{TiffEncoder, TiffValue};

use super::{BOLT, Export, NUT, assert_holds, assert_warns, encoded, grey, objects};
use crate::{SIZE, assert_refused, rectangle};

const BOTH: &[(&str, [usize; 4])] = &[("object", BOLT), ("object", NUT)];

/// The background's value, the bolt's and the nut's.
fn pixels<T: Copy>(values: [T; 3]) -> Vec<T> {
    let masks = [BOLT, NUT].map(|window| rectangle(SIZE, window));
    let place = |at: usize| masks.iter().position(|mask| mask.get(at % SIZE[0], at / SIZE[0]));
    (0..SIZE[0] * SIZE[1]).map(|at| values[place(at).map_or(0, |place| place + 1)]).collect()
}

pub fn tiff<C: ColorType>(pixels: &[C::Inner], pages: usize) -> Vec<u8>
where
    [C::Inner]: TiffValue,
{
    let mut bytes = Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut bytes).unwrap();
    (0..pages).for_each(|_| encoder.write_image::<C>(SIZE[0] as u32, SIZE[1] as u32, pixels).unwrap());
    bytes.into_inner()
}

fn ids() -> Vec<u8> {
    tiff::<Gray16>(&pixels([0, 1, 2]), 1)
}

fn png(windows: &[[usize; 4]]) -> Vec<u8> {
    let masks = Vec::from_iter(windows.iter().map(|&window| rectangle(SIZE, window)));
    encoded(grey(SIZE, |x, y| 255 * u8::from(masks.iter().any(|mask| mask.get(x, y)))), ImageFormat::Png)
}

#[test]
fn a_tiff_holds_ids_of_any_type() {
    let export = Export::with(&["images/a.tif"]);
    for mask in [
        ids(),
        tiff::<Gray8>(&pixels([0, 255, 255]), 1),
        tiff::<Gray16>(&pixels([0, 256, 65_535]), 1),
        tiff::<Gray32>(&pixels([0, 1 << 24, (1 << 24) + 1]), 1),
        tiff::<GrayI32>(&pixels([-1, 7, 70_000]), 1),
        tiff::<GrayI64>(&pixels([0, 1, 2]), 1),
        tiff::<Gray32Float>(&pixels([0.0, 1.0, 2.0]), 1),
        tiff::<RGB8>(&pixels([[0, 0, 0], [0, 200, 0], [200, 0, 0]]).concat(), 1),
    ] {
        assert_holds(&export.write("masks/a.tif", mask).write("notes.json", "{}").open("").unwrap(), &[BOTH]);
    }
    assert_holds(&export.sets("masks", Some("images")).unwrap().0, &[BOTH]);
    export.write("masks/a.tif", tiff::<Gray32Float>(&pixels([0.0, 0.5, 2.0]), 1));
    assert_refused(export.open(""), "its value 0.5 is not an id");
    for pages in [2, 3] {
        assert_refused(
            export.write("masks/a.tif", tiff::<Gray16>(&pixels([0, 1, 2]), pages)).open(""),
            "a stack of pages",
        );
    }
}

#[test]
fn cellpose_keeps_masks_among_the_photos() {
    for (photo, mask) in [("a.tif", "a_masks.tif"), ("a_img.png", "a_masks.tif"), ("a.png", "a_cp_masks.tif")] {
        let export = Export::with(&[&format!("train/{photo}"), "train/a_flows.tif", "train/b.png", "test/a.png"]);
        export.write("train/a_cp_masks.tif", tiff::<Gray16>(&pixels([0, 1, 0]), 1));
        let dataset = export.write(&format!("train/{mask}"), ids()).write("train/a_seg.npy", "").open("").unwrap();
        assert_holds(&dataset, &[BOTH]);
        assert_warns(&dataset, &["b.png: it has no mask file"]);
        assert_refused(export.write(&format!("train/gone{}", &mask[1..]), ids()).open(""), "its photo is missing");
    }
}

#[test]
fn each_object_may_have_a_file() {
    for (photos, masks, class) in [
        (["a/images/a.png", "b/images/b.png"], ["a/masks/x.png", "a/masks/y.png", "b/masks/x.png"], "object"),
        (["a/a.png", "b/b.png"], ["a/masks/nut/x.png", "a/masks/nut/y.png", "b/masks/nut/x.png"], "nut"),
        (["images/1.png", "images/2.png"], ["masks/1/1.png", "masks/1/2.png", "masks/2/1.png"], "object"),
        (["images/a.png", "images/a_1.png"], ["masks/a_0.png", "masks/a_1.png", "masks/a_1_0.png"], "object"),
        (["images/a.png", "images/b.png"], ["masks/a_mask1.png", "masks/a_mask2.png", "masks/b_mask1.png"], "object"),
        (["images/a.png", "images/b.png"], ["masks/a_nut_0.png", "masks/a_nut_1.png", "masks/b_nut_0.png"], "nut"),
        (["images/a.png", "images/b.png"], ["masks/nut/a-0.png", "masks/nut/a-1.png", "masks/nut/b-0.png"], "nut"),
    ] {
        // Objects may overlap, and one may be in pieces.
        let (export, cover) = (Export::with(&photos), [20, 10, 20, 20]);
        export.write(masks[0], png(&[BOLT, NUT])).write(masks[1], png(&[cover])).write(masks[2], png(&[NUT]));
        let dataset = export.open("").unwrap();
        let areas = [0, 1].map(|index| Vec::from_iter(objects(&dataset, index).iter().map(|(_, mask)| mask.area())));
        assert_eq!(areas, [vec![21 * 9 + 14 * 18, 400], vec![14 * 18]], "{masks:?}");
        assert_eq!(dataset.classes(), [class]);
        assert_warns(&dataset, &[]);
    }
}
