//! The photo that lies beside its labels.

use std::fs::File;
use std::io;
use std::path::Path;

use ebbtide_device::AtomicFile;
use image::metadata::Orientation;

use crate::draw::Overlay;
use crate::photo::Header;
use crate::{Error, Photo, Result};

/// Those that labelling tools look for.
const EXTENSIONS: [&str; 7] = ["jpg", "jpeg", "png", "tif", "tiff", "bmp", "webp"];

/// A photo as labelling tools need it: a copy of its file, or an upright PNG if tools might not all show that file
/// the same way up, or not list it. A link would let a tool that mends photos change the original.
pub struct PhotoCopy<'a> {
    photo: &'a Photo,
    /// The file to copy, and its extension.
    original: Option<(&'a Path, &'static str)>,
}

impl<'a> PhotoCopy<'a> {
    /// For the photo that was opened from `path`.
    pub fn new(photo: &'a Photo, path: &'a Path) -> Result<Self> {
        let is_upright = Header::read(path)?.orientation == Orientation::NoTransforms;
        let own = path.extension().unwrap_or_default();
        let extension = EXTENSIONS.into_iter().find(|known| is_upright && own.eq_ignore_ascii_case(known));
        Ok(Self { photo, original: extension.map(|extension| (path, extension)) })
    }

    /// The one that its file must have.
    pub fn extension(&self) -> &'static str {
        self.original.map_or("png", |(_, extension)| extension)
    }

    /// The file appears whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let Some((original, _)) = self.original else { return Overlay::new(self.photo.clone()).save(path) };
        let original = File::open(original).map_err(Error::io(original))?;
        let copy = || {
            let file = AtomicFile::create(path)?;
            io::copy(&mut &original, &mut file.as_file())?;
            file.commit_without_sync()
        };
        copy().map_err(Error::io(path))
    }
}
