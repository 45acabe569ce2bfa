//! Sums of products, written as views, sums and matrix products.

mod equation;

use ebbtide_device::Shape;
use equation::{Equation, Label};

use super::as_caller;
use crate::Tensor;

impl Tensor {
    /// The sum of products that an equation in Einstein's notation describes, on floats of one dtype.
    ///
    /// Letters name each operand's axes, and those that the output lacks are summed over. Without `->`, the output has
    /// the letters that come up once, in alphabetical order. `...` stands for any other axes, a letter that an operand
    /// repeats takes its diagonal, and axes of size 1 broadcast.
    ///
    /// Operands are multiplied from left to right, each pair by one [`matmul`](Self::matmul) that saves what it does.
    /// So put first the pair whose product is small. Like any tensor, each product has at most six axes.
    ///
    /// ```
    /// # use ebbtide_autograd::Tensor;
    /// # use ebbtide_device::{DType, Device};
    /// # let device = Device::dry();
    /// let [queries, keys] = [5, 7].map(|length| Tensor::ones([2, length, 4, 16], DType::F32, &device));
    /// assert_eq!(Tensor::einsum("bqhd,bkhd->bhqk", [queries, keys]).dims(), [2, 4, 5, 7]);
    /// ```
    #[track_caller]
    pub fn einsum(equation: &str, operands: impl IntoIterator<Item = Tensor>) -> Self {
        let operands = Vec::from_iter(operands);
        let Equation { inputs, output } = match Equation::parse(equation, &operands) {
            Ok(equation) => equation,
            Err(cause) => panic!("einsum {equation:?} of {operands:?}: {cause}"),
        };
        let (dtype, device) = (operands[0].dtype(), operands[0].device());
        let are_alike = dtype.is_float() && operands.iter().all(|it| it.dtype() == dtype && it.device() == device);
        assert!(are_alike, "einsum needs one float dtype and one device, got {operands:?}");
        // The labels that outlast the first `done` operands.
        let needed_after = |done: usize| [&output[..], &inputs[done..].concat()].concat();
        for done in 1..=inputs.len() {
            let mut kept = inputs[..done].concat();
            kept.retain(|label| needed_after(done).contains(label));
            kept.sort_unstable();
            kept.dedup();
            let (axes, most) = (kept.len(), Shape::MAX_RANK);
            assert!(axes <= most, "einsum {equation:?} needs a tensor of {axes} axes, and the most is {most}");
        }
        as_caller(|| {
            let mut factors = operands.into_iter().zip(&inputs).map(|(tensor, labels)| Factor::new(tensor, labels));
            let first = factors.next().expect("an equation has a term");
            let product =
                (2..).zip(factors).fold(first, |product, (done, next)| product.times(next, &needed_after(done)));
            product.keeping(|label| output.contains(label)).in_order(&output)
        })
    }
}

/// A tensor with a distinct label for each axis.
struct Factor {
    tensor: Tensor,
    labels: Vec<Label>,
}

impl Factor {
    /// Takes the diagonal wherever a label repeats.
    fn new(tensor: Tensor, labels: &[Label]) -> Self {
        let mut pairs = (0..labels.len()).flat_map(|second| (0..second).map(move |first| [first, second]));
        let Some(pair) = pairs.find(|&[first, second]| labels[first] == labels[second]) else {
            return Self { tensor, labels: labels.into() };
        };
        let order = Shape::from_iter((0..labels.len()).filter(|axis| !pair.contains(axis)).chain(pair));
        let (size, labels) = (tensor.size(pair[0]), Vec::from_iter(order.iter().map(|&axis| labels[axis])));
        Self::new(tensor.permute(order).flatten(-2).step_by(-1, size + 1), &labels[..labels.len() - 1])
    }

    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|own| own == label)
    }

    fn size(&self, label: &Label) -> Option<usize> {
        self.axis(label).map(|axis| self.tensor.size(axis))
    }

    fn sizes(&self, labels: &[Label]) -> Shape {
        labels.iter().map(|label| self.size(label).unwrap_or(1)).collect()
    }

    /// Sums over the other labels.
    fn keeping(self, keeps: impl Fn(&Label) -> bool) -> Self {
        let summed = Shape::from_iter((0..self.labels.len()).filter(|&axis| !keeps(&self.labels[axis])));
        let labels = Vec::from_iter(self.labels.iter().copied().filter(keeps));
        let shape = self.sizes(&labels);
        let adds_nothing = summed.iter().all(|&axis| self.tensor.size(axis) == 1);
        Self { tensor: if adds_nothing { self.tensor.reshape(shape) } else { self.tensor.sum(summed) }, labels }
    }

    /// With an axis of size 1 for each label that it lacks.
    fn in_order(self, labels: &[Label]) -> Tensor {
        let (shape, order) = (self.sizes(labels), Shape::from_iter(labels.iter().filter_map(|label| self.axis(label))));
        self.tensor.permute(order).reshape(shape)
    }

    /// Without the axes that broadcast against `other`, which is as if it had never had them.
    fn beside(self, other: &Self) -> Self {
        let broadcasts = |label: &Label| self.size(label) == Some(1) && other.size(label).is_some();
        let dropped = Vec::from_iter(self.labels.iter().copied().filter(broadcasts));
        self.keeping(|label| !dropped.contains(label))
    }

    /// The product, summed over the labels that are not `needed`.
    fn times(self, other: Self, needed: &[Label]) -> Self {
        let a = self.beside(&other);
        let b = other.beside(&a);
        let a = a.keeping(|label| needed.contains(label) || b.labels.contains(label));
        let b = b.keeping(|label| needed.contains(label) || a.labels.contains(label));
        let (shared, rows): (Vec<_>, Vec<_>) = a.labels.iter().copied().partition(|label| b.labels.contains(label));
        let (batch, summed): (Vec<_>, Vec<_>) = shared.into_iter().partition(|label| needed.contains(label));
        let columns = Vec::from_iter(b.labels.iter().copied().filter(|label| !a.labels.contains(label)));
        let labels = [&batch[..], &rows, &columns].concat();
        if summed.is_empty() {
            return Self { tensor: a.in_order(&labels) * b.in_order(&labels), labels };
        }
        let shape = Shape::from_iter(labels.iter().filter_map(|label| a.size(label).or(b.size(label))));
        let as_matrices = |factor: Self, parts: [&[Label]; 3]| {
            let shape = parts.map(|part| factor.sizes(part).count());
            factor.in_order(&parts.concat()).reshape(shape)
        };
        let product = as_matrices(a, [&batch, &rows, &summed]).matmul(as_matrices(b, [&batch, &summed, &columns]));
        Self { tensor: product.reshape(shape), labels }
    }
}
