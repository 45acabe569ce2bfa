//! A run's photos, in the run's own order.

use std::{path::Path, sync::Arc};

use crc32c::{crc32c, crc32c_append};
use ebbtide::vision::data::{CocoDataset, Contrast, Dataset, Result, Sample, Target, Tiling, Truth};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

/// Some photos of a data set.
#[derive(Clone)]
pub struct Set {
    dataset: Arc<CocoDataset>,
    members: Vec<Member>,
}

#[derive(Clone, Copy)]
struct Member {
    index: usize,
    size: [usize; 2],
    objects: usize,
    labels: u32,
}

/// What a resume knows a photo by.
#[derive(Serialize, Deserialize)]
pub struct PhotoRecord {
    pub name: String,
    /// A checksum of its objects.
    pub labels: u32,
}

impl Set {
    /// All of them.
    pub fn new(dataset: CocoDataset) -> Result<Self> {
        let member = |index| {
            let truth = dataset.truth(index)?;
            Ok(Member { index, size: truth.image_size, objects: truth.objects.labels.len(), labels: checksum(&truth) })
        };
        let members = (0..dataset.len()).into_par_iter().map(member).collect::<Result<_>>()?;
        Ok(Self { dataset: Arc::new(dataset), members })
    }

    /// The photos at these places, in that order.
    pub fn select(&self, places: &[usize]) -> Self {
        Self { dataset: self.dataset.clone(), members: places.iter().map(|&place| self.members[place]).collect() }
    }

    /// Up to `count` of the photos that have objects, from all over the set.
    pub fn some_with_objects(&self, count: usize) -> Self {
        let all: Vec<_> = (0..self.len()).filter(|&place| self.members[place].objects > 0).collect();
        let count = count.min(all.len());
        self.select(&Vec::from_iter((0..count).map(|nth| all[nth * all.len() / count])))
    }

    pub fn list(&self) -> Vec<PhotoRecord> {
        let listed =
            |member: &Member| PhotoRecord { name: self.dataset.name(member.index).into(), labels: member.labels };
        self.members.iter().map(listed).collect()
    }

    pub fn paths(&self) -> Vec<&Path> {
        self.members.iter().map(|member| self.dataset.path(member.index)).collect()
    }

    /// In one photo, or in one tile.
    pub fn max_objects(&self, tiling: Option<Tiling>) -> Result<usize> {
        let in_a_photo = self.members.iter().map(|member| member.objects).max().unwrap_or(0);
        tiling.map_or(Ok(in_a_photo), |tiling| tiling.max_objects(self))
    }

    /// The photos, or their crops, that make an epoch.
    pub fn samples(&self, tiling: Option<Tiling>) -> usize {
        self.members.iter().map(|member| tiling.map_or(1, |tiling| tiling.crops(member.size))).sum()
    }

    /// Of the labels, in their order.
    pub fn checksum(&self) -> u32 {
        self.members.iter().fold(0, |sum, member| crc32c_append(sum, &member.labels.to_le_bytes()))
    }
}

impl Dataset for Set {
    fn len(&self) -> usize {
        self.members.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        self.dataset.get(self.members[index].index)
    }

    fn classes(&self) -> &[String] {
        self.dataset.classes()
    }

    fn contrast(&self) -> Contrast {
        self.dataset.contrast()
    }

    fn truth(&self, index: usize) -> Result<Truth> {
        self.dataset.truth(self.members[index].index)
    }
}

/// The objects' order has no part in it: a new export may list the same ones in another.
fn checksum(Truth { image_size, objects, crowds, .. }: &Truth) -> u32 {
    let of_one = |Target { boxes, labels, masks, .. }: &Target, at: usize, is_crowd: bool| {
        let place = image_size.iter().copied().chain(masks[at].window()).map(|pixels| pixels as u32);
        let words: Vec<_> = place.chain([labels[at], is_crowd.into()]).chain(boxes[at].map(f32::to_bits)).collect();
        crc32c_append(crc32c(bytemuck::cast_slice(&words)), bytemuck::cast_slice(masks[at].bits()))
    };
    let mut each = Vec::new();
    for (target, is_crowd) in [(objects, false), (crowds, true)] {
        each.extend((0..target.labels.len()).map(|at| of_one(target, at, is_crowd)));
    }
    each.sort_unstable();
    crc32c(bytemuck::cast_slice(&each))
}
