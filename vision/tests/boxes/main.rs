//! The box ops against plain references, on every device.

mod losses;
mod predictions;
mod reference;
mod samples;
mod scene;
mod shapes;

fn main() {
    ebbtide_testing::run([losses::all(), predictions::all(), samples::all(), shapes::all()].concat());
}
