//! The ops that read images, feature maps, masks and weights, against plain references, on every device.

mod bottleneck;
mod fpn;
mod mask_logits;
mod masks;
mod patches;
mod preprocess;
mod reference;
mod roi_align;
mod stem;
mod support;
mod weights;

fn main() {
    let lists = [
        bottleneck::cases,
        fpn::cases,
        mask_logits::cases,
        masks::cases,
        patches::cases,
        preprocess::cases,
        roi_align::cases,
        stem::cases,
        weights::cases,
    ];
    ebbtide_testing::run(lists.into_iter().flat_map(|cases| cases()));
}
