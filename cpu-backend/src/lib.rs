//! The CPU back end of ebbtide.
