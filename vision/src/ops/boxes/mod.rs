//! Ops on boxes and their indices. None has a gradient.
