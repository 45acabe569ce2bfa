//! Mask R-CNN as a whole, on every device.

mod chunks;
mod files;
mod micro_batches;
mod mobilenet;
mod overflow;
mod support;
mod targets;
mod tiles;
mod torchvision;
mod training;
mod v2;

fn main() {
    ebbtide_testing::run(
        [
            torchvision::cases(),
            training::cases(),
            chunks::cases(),
            micro_batches::cases(),
            targets::cases(),
            files::cases(),
            mobilenet::cases(),
            v2::cases(),
            overflow::cases(),
            tiles::cases(),
        ]
        .concat(),
    );
}
