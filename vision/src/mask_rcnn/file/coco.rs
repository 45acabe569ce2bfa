//! torchvision's published COCO models, which go by short names.

use std::path::{Path, PathBuf};

use ebbtide_device::{Error, Result, warn};
use ebbtide_vision_data::hub::{self, Published};

const V1: Published<'_> = Published {
    url: "https://download.pytorch.org/models/maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth",
    sha256: "bf2d0c1efbc936eeee2bc95a48e80ebc86b891f61b0106485937fc29f9315fc0",
};
const V2: Published<'_> = Published {
    url: "https://download.pytorch.org/models/maskrcnn_resnet50_fpn_v2_coco-73cbd019.pth",
    sha256: "73cbd0190fcbe3ba339921fbce2c3a0b6bb9126c9a133c85e43a2a8e060a109e",
};
const NAMES: [(&str, Published<'_>); 3] = [("coco", V2), ("coco-v1", V1), ("coco-v2", V2)];

/// By category id, from 1. An empty place is an id that COCO does not use.
const CATEGORIES: &str = "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,\
    stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,backpack,umbrella,,,\
    handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,\
    tennis racket,bottle,,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,\
    pizza,donut,cake,chair,couch,potted plant,bed,,dining table,,,toilet,,tv,laptop,mouse,remote,keyboard,cell phone,\
    microwave,oven,toaster,sink,refrigerator,,book,clock,vase,scissors,teddy bear,hair drier,toothbrush";

/// The published file that `name` stands for, or `None` if it is a path.
pub(super) fn fetch(name: &Path) -> Result<Option<PathBuf>> {
    let text = name.to_str().unwrap_or_default();
    let exists = name.symlink_metadata().is_ok();
    let Some((_, published)) = NAMES.iter().find(|(known, _)| *known == text) else {
        if !exists && text.to_lowercase().starts_with("coco") && !text.contains(['.', '/', '\\']) {
            let names = NAMES.map(|(name, _)| name).join(", ");
            return Err(Error::file(name, format!("there is no such file, and the published models are {names}")));
        }
        return Ok(None);
    };
    // A folder of this name without a model is most likely the data set.
    if exists && (!name.is_dir() || hub::fetch(name).is_ok()) {
        warn(format_args!("opening ./{text}, not the published model of that name. For that one, rename ./{text}"));
        return Ok(None);
    }
    published.fetch().map(Some)
}

/// A name for each category id. No two are the same, so that classes can be matched by name.
pub(super) fn categories() -> Vec<String> {
    let name = |(name, id): (&str, usize)| if name.is_empty() { format!("unused {id}") } else { name.to_owned() };
    CATEGORIES.split(',').zip(1..).map(name).collect()
}

/// The 80 that have objects.
pub(super) fn classes() -> Vec<String> {
    CATEGORIES.split(',').filter(|name| !name.is_empty()).map(String::from).collect()
}
