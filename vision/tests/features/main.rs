//! The ops that read images, feature maps and masks, against naive references, on every device.

mod masks;
mod patches;
mod preprocess;
mod reference;
mod roi_align;
mod support;

fn main() {
    ebbtide_testing::run([masks::cases(), patches::cases(), preprocess::cases(), roi_align::cases()].concat());
}
