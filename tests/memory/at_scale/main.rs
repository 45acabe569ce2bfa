//! Memory at full size, on the dry device. Some tests need a GPU to themselves: ask for them with `--ignored`.

mod full_device;
mod heap;
mod huge_tensors;
mod huge_volumes;
mod long_runs;
mod moves;
mod offloading;
mod on_a_card;
mod other_models;
mod peaks;
mod planning;
mod serving;
mod small_card;
mod small_cases;
mod standard_step;
mod sweeps;
