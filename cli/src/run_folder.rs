//! Where a training run leaves its results.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ebbtide::{Error, Result, nn::save_weights, vision::MaskRcnn};

pub struct RunFolder(PathBuf);

impl RunFolder {
    /// Makes the folder, and finds out before any training that the model can be written there.
    pub fn create(path: &Path) -> Result<Self> {
        let folder = Self(path.into());
        if folder.model_path().exists() {
            return Err(Error::file(folder.model_path(), "a trained model is already here: choose another --out"));
        }
        let writable = fs::create_dir_all(path).and_then(|()| tempfile::tempfile_in(path));
        writable.map_err(|cause| Error::file(path, format!("cannot write the run here: {cause}")))?;
        Ok(folder)
    }

    pub fn model_path(&self) -> PathBuf {
        self.0.join("model.safetensors")
    }

    /// The file also says what using the model needs: its classes and its image size.
    pub fn save_model(&self, model: &MaskRcnn, classes: &[String], size: usize) -> Result<()> {
        let classes = serde_json::to_string(classes).expect("names are plain data");
        let metadata = [("model", "maskrcnn_resnet50_fpn"), ("classes", &classes), ("size", &size.to_string())];
        save_weights(model, self.model_path(), &metadata)
    }
}
