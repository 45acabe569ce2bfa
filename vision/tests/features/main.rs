//! The ops that read images, feature maps and masks, against naive references, on every device.

mod blocks;
mod masks;
mod patches;
mod preprocess;
mod reference;
mod roi_align;
mod support;

fn main() {
    ebbtide_testing::run(
        [blocks::cases(), masks::cases(), patches::cases(), preprocess::cases(), roi_align::cases()].concat(),
    );
}
