//! Tensors and the memory-first tape of ebbtide.
