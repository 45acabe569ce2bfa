//! A *stretch* is a connected set of due recipes, which backward will replay together. This is a union-find forest of them.

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub cost: u64,
    /// Of the recipes' outputs.
    pub bytes: usize,
    pub lasting: usize,
    /// The largest of any one of them.
    pub working_set: usize,
}

#[derive(Default)]
pub(super) struct Stretches {
    /// Numbers below this are of nodes that were cleared.
    first: usize,
    nodes: Vec<Node>,
}

struct Node {
    parent: usize,
    /// Of the whole tree, in a root.
    totals: Totals,
}

impl Stretches {
    /// A stretch with no recipe so far.
    pub fn add(&mut self) -> usize {
        let node = self.first + self.nodes.len();
        self.nodes.push(Node { parent: node, totals: Totals::default() });
        node
    }

    /// `None` for a node that was cleared.
    pub fn root(&mut self, mut node: usize) -> Option<usize> {
        let first = self.first;
        loop {
            let parent = self.nodes[node.checked_sub(first)?].parent;
            if parent == node {
                return Some(node);
            }
            // Halves the path for the next search.
            self.nodes[node - first].parent = self.nodes[parent - first].parent;
            node = parent;
        }
    }

    pub fn totals(&mut self, root: usize) -> &mut Totals {
        &mut self.nodes[root - self.first].totals
    }

    /// Joins the stretch of the root `other` to that of `root`.
    pub fn join(&mut self, root: usize, other: usize) {
        if root != other {
            let more = *self.totals(other);
            self.nodes[other - self.first].parent = root;
            self.totals(root).add(more);
        }
    }

    pub fn clear(&mut self) {
        self.first += self.nodes.len();
        self.nodes.clear();
    }
}

impl Totals {
    pub fn add(&mut self, more: Self) {
        self.lasting += more.lasting;
        self.cost += more.cost;
        self.bytes += more.bytes;
        self.working_set = self.working_set.max(more.working_set);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joining_sums_the_totals_and_clearing_forgets_the_nodes() {
        let mut stretches = Stretches::default();
        let nodes = [1, 2, 4].map(|size| {
            let node = stretches.add();
            *stretches.totals(node) = Totals { cost: size as u64, bytes: size, working_set: size, lasting: 0 };
            node
        });
        stretches.join(nodes[1], nodes[0]);
        stretches.join(nodes[2], nodes[1]);
        assert_eq!(nodes.map(|node| stretches.root(node)), [Some(nodes[2]); 3]);
        let Totals { cost, bytes, working_set, .. } = *stretches.totals(nodes[2]);
        assert_eq!((cost, bytes, working_set), (7, 7, 4));

        stretches.clear();
        let new = stretches.add();
        assert_eq!((stretches.root(nodes[0]), stretches.root(new)), (None, Some(new)));
    }
}
