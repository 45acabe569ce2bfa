//! The CUDA back end of ebbtide.
