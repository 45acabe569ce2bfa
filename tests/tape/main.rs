//! The tape as its users see it: checkpoints, memory, errors and moving blocks.

mod checkpoints;
mod custom_ops;
mod errors;
mod long_chains;
mod memory;
mod moving;
mod peaks;
mod random_graphs;
mod support;

fn main() {
    let families = [
        checkpoints::cases(),
        random_graphs::cases(),
        custom_ops::cases(),
        peaks::cases(),
        memory::cases(),
        errors::cases(),
        moving::cases(),
        long_chains::cases(),
    ];
    ebbtide_testing::run(families.concat());
}
