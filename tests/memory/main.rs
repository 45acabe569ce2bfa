//! Memory as a setting, on whole models: budgets, failures, threads, micro-batches, and the reports.

mod classifier;
mod injected_failures;
mod micro_batches;
mod recordings;
mod reports;
mod resnet;
#[path = "../tape/support.rs"]
#[allow(dead_code, reason = "the tape's tests use the rest")]
mod support;
mod threads;

fn main() {
    let families = [
        resnet::cases(),
        injected_failures::cases(),
        threads::cases(),
        micro_batches::cases(),
        reports::cases(),
        recordings::cases(),
    ];
    ebbtide_testing::run(families.concat());
}
