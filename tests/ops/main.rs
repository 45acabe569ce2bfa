//! Every op on every device, against naive `f64` references.

mod attention;
mod attention_memory;
mod check;
mod conv;
mod create;
mod elementwise;
mod failure;
mod functions;
mod grad_check;
mod gradients;
mod index;
mod input;
mod loss;
mod matmul;
mod norm;
mod panics;
mod parts;
mod pool;
mod print;
mod random;
mod rearrange;
mod reduce;
mod reference;
mod resize;
mod transfer;
mod view;

fn main() {
    let families = [
        transfer::cases(),
        elementwise::cases(),
        functions::cases(),
        view::cases(),
        index::cases(),
        parts::cases(),
        rearrange::cases(),
        create::cases(),
        print::cases(),
        reduce::cases(),
        loss::cases(),
        random::cases(),
        pool::cases(),
        resize::cases(),
        norm::cases(),
        matmul::cases(),
        attention::cases(),
        attention_memory::cases(),
        conv::cases(),
        gradients::cases(),
        grad_check::cases(),
        panics::cases(),
    ];
    ebbtide_testing::run(families.concat());
}
