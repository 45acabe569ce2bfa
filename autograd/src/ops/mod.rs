//! The built-in ops. Each one's doc says what it saves for backward; one that does not say saves nothing.

mod activation;
mod arithmetic;
mod attention;
mod axes;
mod conv;
mod copy;
mod create;
mod elementwise;
mod group_norm;
mod index;
mod linear_loss;
mod loss;
mod matmul;
mod norm;
mod pad;
mod pair;
mod parts;
mod pool;
mod print;
mod reduce;
mod resize;
mod row_norm;
mod transfer;
mod view;

pub use attention::AttentionOptions;
pub use conv::{ConvEpilogue, ConvOptions};
pub(crate) use elementwise::map;
pub use norm::fold_norm;
pub use pair::Pair;
pub use pool::PoolOptions;
