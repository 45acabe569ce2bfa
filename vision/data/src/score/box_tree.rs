//! Finds the boxes near one among many, without trying them all.

const LEAF: usize = 8;

/// Halves its boxes again and again, across the longer side of what they cover.
pub(crate) struct BoxTree {
    bounds: [f64; 4],
    content: Content,
}

enum Content {
    Boxes(Vec<(usize, [f64; 4])>),
    Halves(Box<[BoxTree; 2]>),
}

impl BoxTree {
    /// Boxes read `[x1, y1, x2, y2]`.
    pub(crate) fn new(boxes: impl Iterator<Item = [f64; 4]>) -> Self {
        Self::split(&mut Vec::from_iter(boxes.enumerate()))
    }

    fn split(boxes: &mut [(usize, [f64; 4])]) -> Self {
        let bounds = boxes.iter().map(|&(_, bbox)| bbox).reduce(around).unwrap_or_default();
        if boxes.len() <= LEAF {
            return Self { bounds, content: Content::Boxes(boxes.to_vec()) };
        }
        let (axis, middle) = (usize::from(bounds[3] - bounds[1] > bounds[2] - bounds[0]), boxes.len() / 2);
        boxes.select_nth_unstable_by(middle, |(_, a), (_, b)| {
            (a[axis] + a[axis + 2]).total_cmp(&(b[axis] + b[axis + 2]))
        });
        let (low, high) = boxes.split_at_mut(middle);
        Self { bounds, content: Content::Halves(Box::new([low, high].map(Self::split))) }
    }

    /// The indices of the boxes that meet this one, in order.
    pub(crate) fn near(&self, bbox: [f64; 4]) -> Vec<usize> {
        let (mut found, mut trees) = (Vec::new(), vec![self]);
        while let Some(tree) = trees.pop() {
            match &tree.content {
                _ if !meet(tree.bounds, bbox) => {}
                Content::Boxes(boxes) => found.extend(boxes.iter().filter(|one| meet(one.1, bbox)).map(|one| one.0)),
                Content::Halves(halves) => trees.extend(halves.iter()),
            }
        }
        found.sort_unstable();
        found
    }
}

/// The smallest box that holds both.
pub(crate) fn around(a: [f64; 4], b: [f64; 4]) -> [f64; 4] {
    [a[0].min(b[0]), a[1].min(b[1]), a[2].max(b[2]), a[3].max(b[3])]
}

/// Whether they overlap or touch.
pub(crate) fn meet(a: [f64; 4], b: [f64; 4]) -> bool {
    (0..2).all(|axis| a[axis] <= b[axis + 2] && b[axis] <= a[axis + 2])
}
