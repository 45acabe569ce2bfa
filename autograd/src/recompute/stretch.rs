//! The cost of remaking a connected stretch of evicted values, kept current as stretches join.

use std::{collections::HashSet, mem, sync::Arc};

use parking_lot::Mutex;

/// A node of a union-find forest. Stretches never split, so one that a replay has cut seems dearer than it is.
pub(super) struct Stretch(Mutex<Node>);

enum Node {
    Root(Totals),
    Within(Arc<Stretch>),
}

#[derive(Clone, Copy)]
struct Totals {
    cost: f64,
    /// Smaller trees join larger ones, so a tree's depth is at most the logarithm of this.
    nodes: usize,
}

/// One evicted value's part in its stretch, for as long as it stays evicted.
pub(super) struct Share {
    stretch: Arc<Stretch>,
    cost: f64,
}

impl Stretch {
    /// Of these stretches together, each counted once.
    pub fn cost_of(stretches: &[Arc<Self>]) -> f64 {
        distinct_roots(stretches).iter().map(|(_, totals)| totals.cost).sum()
    }

    fn with_root<R>(self: &Arc<Self>, visit: impl FnOnce(&Arc<Self>, &mut Totals) -> R) -> R {
        let parent = match &mut *self.0.lock() {
            Node::Root(totals) => return visit(self, totals),
            Node::Within(parent) => parent.clone(),
        };
        parent.with_root(visit)
    }
}

/// In the order given and not by address, so that every device sums alike.
fn distinct_roots(stretches: &[Arc<Stretch>]) -> Vec<(Arc<Stretch>, Totals)> {
    let roots = stretches.iter().map(|stretch| stretch.with_root(|root, totals| (root.clone(), *totals)));
    let mut seen = HashSet::new();
    roots.filter(|(root, _)| seen.insert(Arc::as_ptr(root))).collect()
}

impl Share {
    /// Joins a newly evicted value and the stretches beside it into one. Only one thread at a time may do so.
    pub fn join(cost: f64, neighbours: &[Arc<Stretch>]) -> Self {
        let roots = distinct_roots(neighbours);
        let stretch = match roots.iter().max_by_key(|(_, totals)| totals.nodes) {
            Some((largest, _)) => largest.clone(),
            None => Arc::new(Stretch(Mutex::new(Node::Root(Totals { cost: 0.0, nodes: 1 })))),
        };
        let mut more = Totals { cost, nodes: 0 };
        for (root, _) in roots.iter().filter(|(root, _)| !Arc::ptr_eq(root, &stretch)) {
            if let Node::Root(totals) = mem::replace(&mut *root.0.lock(), Node::Within(stretch.clone())) {
                more = Totals { cost: more.cost + totals.cost, nodes: more.nodes + totals.nodes };
            }
        }
        stretch.with_root(|_, own| *own = Totals { cost: own.cost + more.cost, nodes: own.nodes + more.nodes });
        Self { stretch, cost }
    }

    pub fn stretch(&self) -> Arc<Stretch> {
        self.stretch.clone()
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        // Rounding must not make a cost negative.
        self.stretch.with_root(|_, totals| totals.cost = (totals.cost - self.cost).max(0.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stretch_costs_what_its_evicted_values_do() {
        let (left, right) = (Share::join(1.0, &[]), Share::join(2.0, &[]));
        let further = Share::join(4.0, &[right.stretch()]);
        assert_eq!(Stretch::cost_of(&[left.stretch(), right.stretch(), further.stretch()]), 7.0);
        assert_eq!(Stretch::cost_of(&[left.stretch()]), 1.0);

        let between = Share::join(8.0, &[left.stretch(), right.stretch(), further.stretch()]);
        assert_eq!([&left, &right].map(|share| Stretch::cost_of(&[share.stretch()])), [15.0; 2]);
        drop((left, between));
        assert_eq!(Stretch::cost_of(&[further.stretch()]), 6.0);
    }
}
