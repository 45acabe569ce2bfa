//! Running sums and linear recurrences.

use ebbtide_device::{
    Axis, DType, Layout,
    kernels::{MapOp, Scan},
};

use super::{map, operand::shared_dtype};
use crate::{Call, TapeEntry, Tensor};

impl Tensor {
    /// The running sum along `axis`. Integers and masks add exactly, and give an `i32` that wraps around. Like a
    /// [`sum`](Self::sum), a 16-bit result keeps its values in `f32`. Saves nothing.
    #[track_caller]
    pub fn cumsum(self, axis: impl Axis) -> Self {
        let (axis, dtype, stored) = (self.axis("cumsum", axis), self.dtype(), self.view.dtype);
        if !dtype.is_float() {
            return self.cast(DType::I32).scan(Scan { backwards: false }, None, axis, DType::I32);
        }
        let entry = TapeEntry::new([&self]);
        let sums = self.unrounded().scan(Scan { backwards: false }, None, axis, DType::F32);
        entry.record(sums.standing_for(dtype), move |dy, slots| {
            slots.add(0, dy.unrounded().scan(Scan { backwards: true }, None, axis, stored));
        })
    }

    /// The states `h[t] = decay[t] * h[t - 1] + self[t]` along `axis`, from a state of 0. `decay` has this tensor's
    /// dtype, a float, and both broadcast. The state is carried in at least `f32`. Saves `decay`, and the result if
    /// the gradient of `decay` is wanted.
    ///
    /// ```
    /// # use ebbtide_autograd::{Tensor, checkpoint};
    /// /// Mamba's selective scan. `x` and `delta` are `[B, L, D]`, `a` is `[D, N]`, and `b` and `c` are `[B, L, N]`.
    /// fn selective_scan(x: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor {
    ///     // The states are N times as large as `x`, so backward makes them again.
    ///     checkpoint(|| {
    ///         let decay = (delta.clone().unsqueeze(-1) * a).exp();
    ///         let states = ((delta * x).unsqueeze(-1) * b.unsqueeze(2)).linear_scan(1, decay);
    ///         (states * c.unsqueeze(2)).sum([-1])
    ///     })
    /// }
    /// ```
    #[doc(alias = "selective_scan", alias = "associative_scan")]
    #[track_caller]
    pub fn linear_scan(self, axis: impl Axis, decay: Tensor) -> Self {
        self.expect_float("linear_scan");
        let dtype = shared_dtype("linear_scan", &self, &decay);
        let shape = self.shape().broadcast(&decay.shape()).expect("they broadcast");
        let entry = TapeEntry::new([&self, &decay]);
        let (x, decay) = (self.detach().broadcast_to(shape), decay.detach().broadcast_to(shape));
        let (axis, saved) = (x.axis("linear_scan", axis), entry.wants_any().then(|| decay.save()));
        let states = x.scan(Scan { backwards: false }, Some(decay), axis, dtype);
        let (Some(decay), saved) = (saved, entry.save_for(1, &states)) else { return states };
        entry.record(states, move |dy, slots| {
            let dx = dy.scan(Scan { backwards: true }, Some(decay.take()), axis, dtype);
            if let Some(states) = saved {
                // Each decay met the state before it, and the first met 0.
                let (mut first, later) = (shape, shape[axis].saturating_sub(1));
                first[axis] -= later;
                let factors = [dx.clone().narrow(axis, first[axis], later), states.take().narrow(axis, 0, later)];
                let products = map(MapOp::Mul { scale: 1.0 }, factors, dtype);
                slots.add(1, Self::cat([Self::zeros(first, dtype, dx.device()), products], axis));
            }
            slots.add(0, dx);
        })
    }

    /// Runs the kernel along `axis` as this tensor lies, off the tape.
    #[track_caller]
    fn scan(self, kernel: Scan, decay: Option<Self>, axis: usize, dtype: DType) -> Self {
        let (shape, order) = (self.shape(), self.layout().packed().order());
        let place = order.iter().position(|&other| other == axis).expect("each axis has its place");
        let parts = [&order[..place], &[axis], &order[place + 1..]];
        let parts = parts.map(|axes| axes.iter().map(|&axis| shape[axis]).product());
        let layout = Layout::in_order(shape, &order);
        let mut call = Call::new(self.device(), kernel);
        for input in [self].into_iter().chain(decay) {
            call = call.take_input(input.rounded().flat_as(layout, parts));
        }
        call.output_with_layout(layout, dtype).run()
    }
}
