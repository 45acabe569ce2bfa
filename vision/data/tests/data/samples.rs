use ebbtide_vision_data::{Dataset, Photo, Sample, Shapes, Target};

use crate::{assert_refused, rectangle};

fn sample(size: [usize; 2], window: [usize; 4]) -> Sample {
    let photo = Photo::new("black", size[0], size[1], vec![0; size[0] * size[1] * 3]).unwrap();
    let mask = rectangle(size, window);
    Sample::new(photo, Target::new(vec![mask.bbox()], vec![1], vec![mask]))
}

#[test]
fn boxes_and_masks_move_with_the_photo() {
    let original = sample([40, 20], [4, 2, 10, 6]);
    assert_eq!(original.clone().flip(), sample([40, 20], [26, 2, 10, 6]));
    assert_eq!(original.resize([20, 40]), sample([20, 40], [2, 4, 5, 12]));
}

#[test]
fn checking_names_the_photo_the_object_and_the_fault() {
    let check = |change: fn(&mut Target)| {
        let mut target = sample([40, 20], [4, 2, 10, 6]).target;
        change(&mut target);
        target.check("a.png", [40, 20], 3)
    };
    check(|target| *target = Target::default()).unwrap();
    check(|target| target.boxes[0] = [-0.5, 0.0, 40.5, 20.0]).unwrap();
    assert_refused(check(|target| target.labels.clear()), "a.png: 1 boxes, 0 labels and 1 masks");
    assert_refused(check(|target| target.labels[0] = 0), "a.png: object 0: its label 0");
    assert_refused(check(|target| target.labels[0] = 3), "not within 1 to 2");
    assert_refused(check(|target| target.boxes[0][1] = f32::NAN), "not finite");
    assert_refused(check(|target| target.boxes[0][2] = 4.0), "empty or inverted");
    assert_refused(check(|target| target.boxes[0][3] = 22.0), "outside the 40x20 image");
    assert_refused(check(|target| target.masks[0] = rectangle([20, 40], [0; 4])), "for a 20x40 image");
}

#[test]
fn shapes_depend_on_the_seed_and_the_index_alone() {
    let get = |count, seed, index| Shapes::new(count, 32, seed).get(index).unwrap();
    assert_eq!(get(5, 1, 3), get(9, 1, 3));
    assert_ne!(get(5, 1, 3).target, get(5, 2, 3).target);
    assert_ne!(get(5, 1, 3).target, get(5, 1, 4).target);
}

#[test]
fn the_masks_of_shapes_are_exactly_their_bright_pixels() {
    for size in [16, 67] {
        let (shapes, mut seen) = (Shapes::new(40, size, 0), [false; 3]);
        for index in 0..shapes.len() {
            let Sample { photo, target, .. } = shapes.get(index).unwrap();
            target.check(photo.name(), photo.size(), 4).unwrap();
            assert!((1..=4).contains(&target.boxes.len()));
            assert!(target.masks.iter().zip(&target.boxes).all(|(mask, bbox)| mask.bbox() == *bbox));
            for (at, pixel) in photo.rgb().chunks(3).enumerate() {
                let owners = target.masks.iter().zip(&target.labels).filter(|(mask, _)| mask.get(at % size, at / size));
                let bright = (1..).zip(pixel).filter(|(_, value)| **value > 150).map(|(channel, _)| channel);
                assert!(owners.map(|(_, label)| *label).eq(bright), "photo {index}, pixel {at}");
            }
            target.labels.iter().for_each(|&label| seen[label as usize - 1] = true);
        }
        assert_eq!(seen, [true; 3]);
    }
}
