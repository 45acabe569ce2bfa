use ebbtide_device::kernels::{Map, MapOp};

use super::heads_inside;
use crate::{Call, TapeEntry, Tensor};

/// A full cache grows by this share of its positions, and by at least so many.
const GROWTH_DIVISOR: usize = 4;
const MIN_GROWTH: usize = 64;

/// One attention layer's keys and values so far, for generation. New positions are written in place.
///
/// ```
/// # use ebbtide_autograd::{AttentionOptions, KvCache, Tensor};
/// # use ebbtide_device::{DType, Device};
/// # let device = &Device::dry();
/// let mut cache = KvCache::new();
/// for new_tokens in [20, 1, 3] {
///     let [q, k, v] = [(); 3].map(|()| Tensor::zeros([1, 8, new_tokens, 64], DType::BF16, device));
///     let (k, v) = cache.append(k, v);
///     let mixed = q.attention(k, v, AttentionOptions::new().causal_lower_right());
/// }
/// assert_eq!(cache.len(), 24);
/// ```
///
/// A clone goes its own way, and copies the values when either is next appended to.
#[derive(Clone, Debug, Default)]
pub struct KvCache {
    /// With room for further positions.
    buffers: Option<[Tensor; 2]>,
    len: usize,
    first_capacity: usize,
}

impl KvCache {
    /// An empty cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty cache that will not have to grow before it holds this many positions.
    pub fn with_capacity(positions: usize) -> Self {
        Self { first_capacity: positions, ..Self::default() }
    }

    /// The positions that it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds keys `[B, G, S, D]` and values `[B, G, S, E]`, and gives all that it holds. Gradients flow through it.
    /// While the results of the last call are held or saved, it has to copy.
    #[track_caller]
    pub fn append(&mut self, keys: Tensor, values: Tensor) -> (Tensor, Tensor) {
        let fits = keys.shape().len() == 4 && values.shape().len() == 4 && keys.shape()[..3] == values.shape()[..3];
        assert!(fits, "a cache takes keys [B, G, S, D] and values [B, G, S, E], got {keys:?} and {values:?}");
        for (held, new) in self.buffers.iter().flatten().zip([&keys, &values]) {
            let fits =
                new.dtype() == held.dtype() && [0, 1, 3].iter().all(|&axis| new.shape()[axis] == held.shape()[axis]);
            assert!(fits && new.device() == held.device(), "{new:?} cannot join a cache of {held:?}");
        }
        let (start, end) = (self.len, self.len + keys.shape()[2]);
        let [old_keys, old_values] = self.buffers.take().map_or([None, None], |buffers| buffers.map(Some));
        let buffers = [
            self.with_room(old_keys, &keys, end).write(start, keys),
            self.with_room(old_values, &values, end).write(start, values),
        ];
        let [keys, values] = buffers.clone().map(|buffer| buffer.narrow(2, 0, end));
        (self.buffers, self.len) = (Some(buffers), end);
        (keys, values)
    }

    #[track_caller]
    fn with_room(&self, buffer: Option<Tensor>, new: &Tensor, positions: usize) -> Tensor {
        let grown = positions + (positions / GROWTH_DIVISOR).max(MIN_GROWTH);
        let capacity = if positions <= self.first_capacity { self.first_capacity } else { grown };
        let [batch, heads, _, size] = new.dims();
        let empty = || Tensor::filled(heads_inside([batch, heads, capacity, size]), 0.0, new.dtype(), new.device());
        match buffer {
            Some(buffer) if positions <= buffer.shape()[2] => buffer,
            Some(buffer) => empty().write(0, buffer.narrow(2, 0, self.len)),
            None => empty(),
        }
    }
}

impl Tensor {
    /// Puts `part` in a cache's buffer, at positions from `start` on that nothing has written.
    #[track_caller]
    fn write(self, start: usize, part: Tensor) -> Self {
        let (entry, len) = (TapeEntry::new([&self, &part]), part.shape()[2]);
        let copy = Call::new(self.device(), Map { op: MapOp::Copy, in_place: None }).input(&part);
        let whole = copy.update_part(self.detach(), |whole| whole.slice(2, start, len, 1)).run();
        entry.record(whole, move |dy, slots| {
            slots.add(1, dy.clone().narrow(2, start, len));
            // Earlier writes take only their own positions from it.
            slots.add(0, dy);
        })
    }
}
