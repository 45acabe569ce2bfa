//! Every op on every device, against naive `f64` references.

mod check;
mod conv;
mod elementwise;
mod failure;
mod gradients;
mod index;
mod input;
mod loss;
mod matmul;
mod norm;
mod panics;
mod pool;
mod random;
mod reduce;
mod reference;
mod transfer;
mod view;

fn main() {
    let families = [
        transfer::cases(),
        elementwise::cases(),
        view::cases(),
        index::cases(),
        reduce::cases(),
        loss::cases(),
        random::cases(),
        pool::cases(),
        norm::cases(),
        matmul::cases(),
        conv::cases(),
        gradients::cases(),
        panics::cases(),
    ];
    ebbtide_testing::run(families.concat());
}
