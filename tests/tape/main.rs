//! The tape as its users see it: checkpoints, budgets, memory, errors and moving blocks.

mod adapters;
mod budgets;
mod checkpoints;
mod custom_ops;
mod during_backward;
mod errors;
mod fusion;
mod kernels;
mod long_chains;
mod losses;
mod memory;
mod moving;
mod offloading;
mod parallel;
mod peaks;
mod random_chain;
mod random_failures;
mod random_graphs;
mod random_program;
mod recipes;
mod relu_signs;
mod second_order;
mod silent;
mod support;
mod wgan;

fn main() {
    parallel::run_if_a_rank();
    let families = [
        checkpoints::cases(),
        random_graphs::cases(),
        random_failures::cases(),
        fusion::cases(),
        adapters::cases(),
        budgets::cases(),
        during_backward::cases(),
        recipes::cases(),
        custom_ops::cases(),
        peaks::cases(),
        memory::cases(),
        relu_signs::cases(),
        errors::cases(),
        silent::cases(),
        second_order::cases(),
        wgan::cases(),
        moving::cases(),
        offloading::cases(),
        long_chains::cases(),
        losses::cases(),
        parallel::cases(),
    ];
    ebbtide_testing::run(families.concat());
}
