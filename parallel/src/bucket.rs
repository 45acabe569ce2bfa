//! Gradients that travel together, as one flat `f32` tensor.

use ebbtide_autograd::{Call, Tensor};
use ebbtide_device::{
    DType, Device, Layout, Shape,
    kernels::{Map, MapOp},
};

/// In elements. An optimiser takes a gradient at a multiple of 16 bytes without a copy.
const ALIGNMENT: usize = 4;

#[derive(Default)]
pub(crate) struct Bucket {
    /// Each weight's number, and where its gradient lies: in the weight's own order of axes.
    pub members: Vec<(usize, Layout)>,
    pub len: usize,
}

impl Bucket {
    /// Fills buckets with the weights in turn. One of more than `capacity` elements has a bucket to itself.
    pub fn fill(weights: impl Iterator<Item = (usize, Layout)>, capacity: usize) -> Vec<Self> {
        let mut buckets = Vec::<Self>::new();
        for (weight, layout) in weights {
            let count = layout.shape.count();
            if buckets.last().is_none_or(|last| last.len.next_multiple_of(ALIGNMENT) + count > capacity) {
                buckets.push(Self::default());
            }
            let bucket = buckets.last_mut().expect("there is one now");
            let offset = bucket.len.next_multiple_of(ALIGNMENT);
            bucket.members.push((weight, Layout { offset, ..layout }));
            bucket.len = offset + count;
        }
        buckets
    }

    /// Takes its members' gradients, times `scale`, into a tensor that nobody else holds. A missing one is zeros.
    pub fn pack(&self, gradients: &mut [Option<Tensor>], scale: f32, device: &Device) -> Tensor {
        if let [(weight, layout)] = self.members[..]
            && let Some(gradient) = gradients[weight].take()
        {
            // A large gradient is sent from where it lies.
            let flat = (gradient.cast(DType::F32) * scale).permute(layout.order()).contiguous().reshape([self.len]);
            return flat.exclusive();
        }
        let mut flat = Tensor::zeros([self.len], DType::F32, device);
        for &(weight, layout) in &self.members {
            let Some(gradient) = gradients[weight].take() else { continue };
            let copy = Call::new(device, Map { op: MapOp::Affine { scale, shift: 0.0 }, in_place: None });
            flat = copy.input(&gradient).update_part(flat, |_| layout).run();
        }
        flat
    }

    /// Each member's gradient, as a view.
    pub fn unpack(&self, flat: Tensor) -> impl Iterator<Item = (usize, Tensor)> {
        self.members.iter().map(move |&(weight, layout)| {
            let (order, mut back) = (layout.order(), Shape::from_iter(0..layout.shape.len()));
            back.sort_by_key(|&position| order[position]);
            let part = flat.clone().narrow(0, layout.offset, layout.shape.count());
            (weight, part.reshape(Shape::from_iter(order.iter().map(|&axis| layout.shape[axis]))).permute(back))
        })
    }
}
