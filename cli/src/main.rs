//! The `ebbtide` command. Results go to standard output, and progress and errors to standard error.

mod bench;
mod choices;
mod data;
mod figures;
mod progress;
mod run_folder;
mod train;

use std::process::ExitCode;

use clap::Parser;

/// Trains Mask R-CNN in little GPU memory.
#[derive(Parser)]
#[command(name = "ebbtide", version)]
enum Command {
    Bench(bench::Bench),
    Train(train::Train),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Bench(bench) => bench.run(),
        Command::Train(train) => train.run(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
