//! Detecting in a large photo, a tile at a time.
