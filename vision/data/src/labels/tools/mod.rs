//! The labelling tools' own formats. Each reader gives the shapes on each photo, and `shapes` makes objects of them.

pub(super) mod cvat;
mod figure;
pub(super) mod labelme;
mod shapes;
mod typed_names;
pub(super) mod via;
pub(super) mod yolo;
