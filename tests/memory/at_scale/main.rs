//! Memory at full size, on the dry device. The tests in `on_a_card` need a GPU to themselves: ask for them with
//! `--ignored`.

mod full_device;
mod heap;
mod long_runs;
mod on_a_card;
mod peaks;
mod planning;
mod standard_step;
mod sweeps;
