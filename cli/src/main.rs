//! The `ebbtide` command. Results go to standard output, and progress and errors to standard error.

// `println!` and `eprintln!` panic once their reader has left. `output` has what to use instead.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod bench;
mod check;
mod choices;
mod data;
mod data_table;
mod doctor;
mod eval;
mod export;
mod figures;
mod folder_lock;
mod memory;
mod output;
mod plan;
mod predict;
mod progress;
mod provenance;
mod run_folder;
mod train;
mod workload;

use std::process::ExitCode;

use clap::Parser;
use output::tell;

/// Trains Mask R-CNN in little GPU memory.
#[derive(Parser)]
#[command(name = "ebbtide", version)]
enum Command {
    Bench(bench::Bench),
    Plan(plan::Plan),
    Check(check::Check),
    Eval(eval::Eval),
    Train(Box<train::Train>),
    Predict(predict::Predict),
    Export(export::Export),
    Doctor(doctor::Doctor),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Bench(bench) => bench.run(),
        Command::Plan(plan) => plan.run(),
        Command::Check(check) => check.run(),
        Command::Eval(eval) => eval.run(),
        Command::Train(train) => train.run(),
        Command::Predict(predict) => predict.run(),
        Command::Export(export) => export.run(),
        Command::Doctor(doctor) => doctor.run(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tell!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
