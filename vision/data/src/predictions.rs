//! The names in the folder that `ebbtide predict` writes, which must not be taken for a data set.

/// A COCO file that lists the photos.
pub const INDEX: &str = "photos.json";
/// In the index's `info`. It tells a folder of predictions from one that only has the same names in it.
pub const VERSION_KEY: &str = "predict_format_version";

/// The folder of photos with their objects drawn in.
pub const OVERLAYS: &str = "overlays";
/// The folder of masks.
pub const MASKS: &str = "masks";
/// The folder of a labelme set.
pub const LABELME: &str = "labelme";
/// The folder of a YOLO set.
pub const YOLO: &str = "yolo";
pub(crate) const FOLDERS: [&str; 4] = [OVERLAYS, MASKS, LABELME, YOLO];
