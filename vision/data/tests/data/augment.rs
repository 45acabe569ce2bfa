//! Colour, turns, copy-paste and crops.
