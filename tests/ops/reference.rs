//! What references are written in: `f64` numbers that note their own derivatives, and row-major arrays of them.
//! So a reference states only the forward formula, and shares no backward rule with the code under test.

use std::{cell::RefCell, iter::Sum, ops};

thread_local! {
    /// For each number so far, the two that it was made from, and its slope against each.
    static PARENTS: RefCell<Vec<[(usize, f64); 2]>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy)]
pub struct Real {
    pub value: f64,
    id: usize,
}

impl Real {
    pub fn new(value: f64) -> Self {
        Self::with_parents(value, [(0, 0.0); 2])
    }

    fn with_parents(value: f64, parents: [(usize, f64); 2]) -> Self {
        PARENTS.with_borrow_mut(|all| {
            all.push(parents);
            Self { value, id: all.len() - 1 }
        })
    }

    fn chain(self, value: f64, slope: f64) -> Self {
        Self::with_parents(value, [(self.id, slope), (0, 0.0)])
    }

    pub fn exp(self) -> Self {
        self.chain(self.value.exp(), self.value.exp())
    }

    pub fn ln(self) -> Self {
        self.chain(self.value.ln(), self.value.recip())
    }

    pub fn sqrt(self) -> Self {
        self.chain(self.value.sqrt(), 0.5 / self.value.sqrt())
    }

    pub fn sigmoid(self) -> Self {
        Self::new(1.0) / ((self * -1.0).exp() + 1.0)
    }

    pub fn relu(self) -> Self {
        if self.value > 0.0 { self } else { Self::new(0.0) }
    }
}

macro_rules! operators {
    ($($operator:ident::$method:ident($a:ident, $b:ident) has slopes $da:expr, $db:expr;)*) => {$(
        impl ops::$operator for Real {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                let ($a, $b) = (self.value, other.value);
                Self::with_parents($a.$method($b), [(self.id, $da), (other.id, $db)])
            }
        }

        impl ops::$operator<f64> for Real {
            type Output = Self;

            fn $method(self, other: f64) -> Self {
                self.$method(Self::new(other))
            }
        }
    )*};
}
operators! {
    Add::add(a, b) has slopes 1.0, 1.0;
    Sub::sub(a, b) has slopes 1.0, -1.0;
    Mul::mul(a, b) has slopes b, a;
    Div::div(a, b) has slopes 1.0 / b, -a / (b * b);
}

impl Sum for Real {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::new(0.0), ops::Add::add)
    }
}

#[derive(Clone)]
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<Real>,
}

/// Visits every index of a shape in row-major order.
pub fn for_each_index(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut index = vec![0; shape.len()];
    for mut flat in 0..shape.iter().product() {
        for (position, size) in index.iter_mut().zip(shape).rev() {
            (*position, flat) = (flat % size, flat / size);
        }
        visit(&index);
    }
}

impl Array {
    pub fn new(shape: &[usize], values: &[f32]) -> Self {
        Self { shape: shape.to_vec(), values: values.iter().map(|&value| Real::new(value.into())).collect() }
    }

    pub fn from_fn(shape: &[usize], mut value: impl FnMut(&[usize]) -> Real) -> Self {
        let mut values = Vec::new();
        for_each_index(shape, |index| values.push(value(index)));
        Self { shape: shape.to_vec(), values }
    }

    pub fn dims<const N: usize>(&self) -> [usize; N] {
        self.shape[..].try_into().unwrap()
    }

    /// The index may be one of a shape that this array broadcasts to.
    pub fn position(&self, index: &[usize]) -> usize {
        let own = index[index.len() - self.shape.len()..].iter().zip(&self.shape);
        own.fold(0, |flat, (&position, &size)| flat * size + if size == 1 { 0 } else { position })
    }

    pub fn at(&self, index: &[usize]) -> Real {
        self.values[self.position(index)]
    }

    pub fn map(&self, function: impl Fn(Real) -> Real) -> Self {
        Self { shape: self.shape.clone(), values: self.values.iter().copied().map(function).collect() }
    }

    pub fn zip(&self, other: &Self, function: impl Fn(Real, Real) -> Real) -> Self {
        Self::from_fn(&broadcast(&self.shape, &other.shape), |index| function(self.at(index), other.at(index)))
    }

    /// The sums down to a shape that broadcasts to this array's.
    pub fn sum_to(&self, shape: &[usize]) -> Self {
        let mut sums = Self::from_fn(shape, |_| Real::new(0.0));
        for_each_index(&self.shape, |index| {
            let position = sums.position(index);
            sums.values[position] = sums.values[position] + self.at(index);
        });
        sums
    }

    pub fn mean(&self) -> Self {
        self.sum_to(&[]).map(|sum| sum / self.values.len() as f64)
    }

    pub fn reshape(&self, shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), values: self.values.clone() }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        self.values.iter().map(|real| real.value as f32).collect()
    }

    /// The gradients of `Σ weights · self`. All of this thread's numbers are spent afterwards.
    pub fn gradients(self, weights: &[f32], inputs: &[Array]) -> Vec<Vec<f32>> {
        let parents = PARENTS.take();
        let mut slopes = vec![0.0; parents.len()];
        for (real, &weight) in self.values.iter().zip(weights) {
            slopes[real.id] += f64::from(weight);
        }
        for (id, parents) in parents.iter().enumerate().rev() {
            for &(parent, slope) in parents.iter().filter(|(_, slope)| *slope != 0.0) {
                slopes[parent] += slopes[id] * slope;
            }
        }
        inputs.iter().map(|input| input.values.iter().map(|real| slopes[real.id] as f32).collect()).collect()
    }
}

pub fn broadcast(a: &[usize], b: &[usize]) -> Vec<usize> {
    let size = |shape: &[usize], from_end: usize| shape.iter().rev().nth(from_end).copied().unwrap_or(1);
    (0..a.len().max(b.len())).rev().map(|i| if size(a, i) == 1 { size(b, i) } else { size(a, i) }).collect()
}
