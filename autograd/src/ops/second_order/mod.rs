//! The second-order rules of the ops whose plain rules are kernels of their own. See `tape/second_order.rs`.

mod activation;
mod conv;
mod matmul;
mod norm;
mod parts;

pub(super) use activation::{activation, share_of_maximum, through_slope};
pub(super) use conv::{conv, conv_transpose};
pub(super) use matmul::{linear, matmul};
pub(super) use norm::{batch_norm, group_norm, row_norm, variance};
pub(super) use parts::split;
