//! How a run varies its photos, and the flags that say so.

use clap::{Args, ValueEnum};
use ebbtide::{Result, vision::data::LoaderOptions};
use serde::{Deserialize, Serialize};

use super::{defaults, orientation::lie_every_way, set::Set};
use crate::{
    choices::{fraction, positive},
    output::note,
};

/// Each field has its flag's name. What an older run's settings lack, it did not do.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(default)]
pub struct Augmentation {
    scale_jitter: Option<[f32; 2]>,
    color_jitter: f32,
    copy_paste: f32,
    horizontal_flip: bool,
    vertical_flip: bool,
    quarter_turns: bool,
}

impl Default for Augmentation {
    fn default() -> Self {
        Self {
            scale_jitter: None,
            color_jitter: 0.0,
            copy_paste: 0.0,
            horizontal_flip: true,
            vertical_flip: false,
            quarter_turns: false,
        }
    }
}

impl Augmentation {
    pub fn add_to(&self, options: LoaderOptions) -> LoaderOptions {
        let options = options.flip(self.horizontal_flip).vertical_flip(self.vertical_flip);
        let options = options.quarter_turns(self.quarter_turns).color_jitter(self.color_jitter);
        let options = options.copy_paste(self.copy_paste);
        match self.scale_jitter {
            Some([least, most]) => options.scale_jitter(least, most),
            None => options,
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Augmentation")]
pub struct AugmentationFlags {
    #[arg(long, value_name = "LEAST,MOST|off", value_parser = range, help = scale_jitter_help())]
    scale_jitter: Option<Range>,
    #[arg(long, alias = "colour-jitter", value_name = "STRENGTH|off", value_parser = fraction, help = format!(
        "Vary brightness, contrast and saturation by up to this share, and hue a little [default: {}]",
        defaults::COLOR_JITTER
    ))]
    color_jitter: Option<f32>,
    #[arg(long, value_name = "CHANCE|off", value_parser = fraction, help = format!(
        "The share of photos that get objects of another pasted over them [default: {}]", defaults::COPY_PASTE
    ))]
    copy_paste: Option<f32>,
    /// Mirror half of the photos left to right. Turn it off if that changes an object's class [default: on]
    #[arg(long, value_name = "WHEN")]
    horizontal_flip: Option<Switch>,
    /// Mirror half of the photos top to bottom [default: auto]
    #[arg(long, value_name = "WHEN")]
    vertical_flip: Option<WhenToTurn>,
    /// Turn each photo by 0, 90, 180 or 270 degrees [default: auto]
    #[arg(long, value_name = "WHEN")]
    quarter_turns: Option<WhenToTurn>,
}

/// `None` is `off`.
#[derive(Clone, Copy)]
struct Range(Option<[f32; 2]>);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum WhenToTurn {
    /// If the labelled objects lie every way, as under a microscope or from the air
    Auto,
    On,
    Off,
}

impl AugmentationFlags {
    /// The flags that were given, over these.
    pub fn over(&self, base: Augmentation) -> Augmentation {
        Augmentation {
            scale_jitter: self.scale_jitter.map_or(base.scale_jitter, |given| given.0),
            color_jitter: self.color_jitter.unwrap_or(base.color_jitter),
            copy_paste: self.copy_paste.unwrap_or(base.copy_paste),
            horizontal_flip: self.horizontal_flip.map_or(base.horizontal_flip, |given| given == Switch::On),
            vertical_flip: settled(self.vertical_flip).unwrap_or(base.vertical_flip),
            quarter_turns: settled(self.quarter_turns).unwrap_or(base.quarter_turns),
        }
    }

    /// For a new run. It says what `auto` has found.
    pub fn defaults(&self, photos: &Set, is_tiled: bool) -> Result<Augmentation> {
        // A vertical flip makes a mirror image too.
        let may_mirror = self.horizontal_flip != Some(Switch::Off);
        let mut open = Vec::new();
        open.extend((may_mirror && settled(self.vertical_flip).is_none()).then_some("--vertical-flip"));
        open.extend(settled(self.quarter_turns).is_none().then_some("--quarter-turns"));
        let has_no_up = !open.is_empty() && lie_every_way(photos)?;
        if !open.is_empty() {
            let (found, when) = if has_no_up { ("lie", "on") } else { ("are not seen to lie", "off") };
            note!("orientation: the objects {found} every way, so it takes {} {when}", open.join(&format!(" {when} ")));
        }
        Ok(Augmentation {
            scale_jitter: Some(if is_tiled { defaults::SCALE_JITTER_OF_CROPS } else { defaults::SCALE_JITTER }),
            color_jitter: defaults::COLOR_JITTER,
            copy_paste: defaults::COPY_PASTE,
            horizontal_flip: true,
            vertical_flip: has_no_up && may_mirror,
            quarter_turns: has_no_up,
        })
    }
}

fn settled(flag: Option<WhenToTurn>) -> Option<bool> {
    flag.filter(|&when| when != WhenToTurn::Auto).map(|when| when == WhenToTurn::On)
}

fn scale_jitter_help() -> String {
    let [photos, crops] =
        [defaults::SCALE_JITTER, defaults::SCALE_JITTER_OF_CROPS].map(|[least, most]| format!("{least},{most}"));
    format!(
        "Zoom each photo by a random factor in this range, and pad or crop it to its size [default: {photos}, or \
         {crops} with tiles]"
    )
}

fn range(text: &str) -> Result<Range, &'static str> {
    if text == "off" {
        return Ok(Range(None));
    }
    let (least, most) = text.split_once(',').ok_or("give two numbers, such as 0.5,1.5, or `off`")?;
    Ok(Range(Some([positive(least)?, positive(most)?])))
}
