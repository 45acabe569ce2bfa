//! Every op on every device, against naive `f64` references.

mod attention;
mod attention_memory;
mod attention_options;
#[cfg(feature = "burn")]
mod burn_data;
#[cfg(feature = "burn-flex")]
mod burn_oracle;
mod check;
mod class_loss;
mod conv;
mod create;
mod ctc;
mod edge_cases;
mod elementwise;
mod failure;
mod functions;
mod gather;
mod grad_check;
mod gradients;
mod habits;
mod index;
mod input;
mod linear_loss;
mod loss;
mod loss_options;
mod losses_in_pytorch;
mod masks;
mod matmul;
mod norm;
mod out_of_range;
mod panics;
mod parts;
mod places;
mod pool;
mod precision;
mod print;
mod pytorch;
mod random;
mod rearrange;
mod reduce;
mod reference;
mod resize;
mod sample_norm;
mod statistics;
mod transfer;
mod view;
mod volumes;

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
        habits::cases(),
        pytorch::cases(),
        edge_cases::cases(),
        reduce::cases(),
        statistics::cases(),
        masks::cases(),
        gather::cases(),
        loss::cases(),
        linear_loss::cases(),
        class_loss::cases(),
        loss_options::cases(),
        ctc::cases(),
        losses_in_pytorch::cases(),
        random::cases(),
        pool::cases(),
        resize::cases(),
        norm::cases(),
        sample_norm::cases(),
        matmul::cases(),
        attention::cases(),
        attention_memory::cases(),
        attention_options::cases(),
        conv::cases(),
        volumes::cases(),
        gradients::cases(),
        grad_check::cases(),
        out_of_range::cases(),
        precision::cases(),
        panics::cases(),
        places::cases(),
        #[cfg(feature = "burn")]
        burn_data::cases(),
        #[cfg(feature = "burn-flex")]
        burn_oracle::cases(),
    ];
    ebbtide_testing::run(families.concat());
}
