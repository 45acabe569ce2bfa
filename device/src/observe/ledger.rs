use std::{cmp::Reverse, collections::BTreeMap};

use super::{Category, Holder, Phase, Place};
use crate::Bytes;

/// What each block is for. Blocks go by their ids, and a freed one has no size.
#[derive(Clone, Default)]
pub(crate) struct Ledger {
    lines: Vec<Line>,
    /// On the card, and on the host.
    totals: [[usize; Category::ALL.len()]; 2],
}

#[derive(Clone)]
struct Line {
    size: usize,
    place: Place,
    own: Category,
    /// What the tape keeps it as.
    held_as: Option<Category>,
    is_on_host: bool,
}

impl Line {
    fn new(size: usize) -> Self {
        let place = Place::current();
        let own = if place.phase == Phase::Backward { Category::Gradients } else { Category::OtherTensors };
        Self { size, place, own, held_as: None, is_on_host: false }
    }

    /// A weight that an op saved is still a weight: the save costs nothing.
    fn category(&self) -> Category {
        match self.own {
            Category::OtherTensors | Category::Gradients => self.held_as.unwrap_or(self.own),
            own => own,
        }
    }
}

impl Ledger {
    pub fn open(&mut self, block: usize, size: usize) {
        if block == self.lines.len() {
            self.lines.push(Line::new(0));
        }
        self.edit(block, |line| *line = Line::new(size));
    }

    pub fn close(&mut self, block: usize) {
        self.edit(block, |line| line.size = 0);
    }

    /// Counts a block that is being overwritten towards the op that overwrites it. A gradient that is scaled, clipped or
    /// added to outside backward is still a gradient.
    pub fn reuse(&mut self, block: usize) {
        self.edit(block, |line| {
            let new = Line { is_on_host: line.is_on_host, ..Line::new(line.size) };
            let stays_gradient = line.own == Category::Gradients && new.place.phase == Phase::Forward;
            *line = if stays_gradient { Line { own: line.own, ..new } } else { new };
        });
    }

    pub fn assign(&mut self, block: usize, category: Category) {
        self.edit(block, |line| line.own = category);
    }

    pub fn hold_as(&mut self, block: usize, category: Option<Category>) {
        self.edit(block, |line| line.held_as = category);
    }

    pub fn set_on_host(&mut self, block: usize, is_on_host: bool) {
        self.edit(block, |line| line.is_on_host = is_on_host);
    }

    pub fn totals(&self) -> BTreeMap<Category, Bytes> {
        Category::ALL.into_iter().map(|category| (category, Bytes(self.totals[0][category as usize]))).collect()
    }

    /// Without the categories that have nothing there.
    pub fn totals_on_host(&self) -> BTreeMap<Category, Bytes> {
        let totals = Category::ALL.into_iter().map(|category| (category, Bytes(self.totals[1][category as usize])));
        totals.filter(|(_, bytes)| bytes.0 > 0).collect()
    }

    /// The largest first.
    pub fn holders(&self) -> Vec<Holder> {
        let mut sums = BTreeMap::<_, (usize, usize)>::new();
        for line in self.lines.iter().filter(|line| line.size > 0 && !line.is_on_host) {
            let is_lasting = matches!(line.category(), Category::Weights | Category::OptimizerState);
            let name = if is_lasting { "all".into() } else { line.place.name() };
            let (bytes, tensors) = sums.entry((line.category(), name)).or_default();
            *bytes += line.size;
            *tensors += 1;
        }
        let holder = |((category, name), (bytes, tensors))| Holder { name, category, bytes: Bytes(bytes), tensors };
        let mut holders: Vec<_> = sums.into_iter().map(holder).collect();
        holders.sort_by_key(|holder| Reverse(holder.bytes));
        holders
    }

    fn edit(&mut self, block: usize, change: impl FnOnce(&mut Line)) {
        let line = &mut self.lines[block];
        self.totals[usize::from(line.is_on_host)][line.category() as usize] -= line.size;
        change(line);
        self.totals[usize::from(line.is_on_host)][line.category() as usize] += line.size;
    }
}
