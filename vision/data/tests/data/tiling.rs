//! Tiles, and merging what is found in them.
