//! What ebbtide's tests share. A test target sets `harness = false`, and its `main` calls [`run`] on its [`cases!`].

mod compare;
mod fake_cuda;
mod gradient_check;
mod harness;

pub use compare::{assert_close, assert_values_close, random_values, relative_distance, tolerance};
pub use fake_cuda::FakeCuda;
pub use gradient_check::check_gradients;
pub use harness::{Case, dry_without_host, new_device_like, run};
