//! The box ops against plain references, on every device.

mod predictions;
mod reference;
mod samples;
mod scene;
mod shapes;

fn main() {
    ebbtide_testing::run([predictions::all(), samples::all(), shapes::all()].concat());
}
