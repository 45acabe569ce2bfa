//! A backward pass that averages gradients over the ranks while it runs. See Note [Votes around collectives].
//!
//! The opening vote says how late each weight's gradient is final on any rank, so all fill the same buckets and send
//! them in the same order, though their graphs may differ. The closing vote says which weights got a gradient.

use std::collections::{HashMap, HashSet};

use ebbtide_autograd::{BackwardPass, Gradients, Param, Tensor};
use ebbtide_device::{DType, Device, Error, Layout, Phase, Place, Result};
use ebbtide_nn::Module;

use crate::{bucket::Bucket, exchange::InFlight, fingerprint::fingerprint, message::MAX_NUMBERS, peers::Peers};

/// A trainable weight, once even if it is tied.
struct Weight {
    param: Param,
    layout: Layout,
    dtype: DType,
}

struct Reduction<'a> {
    peers: &'a Peers,
    device: &'a Device,
    buckets: Vec<Bucket>,
    /// For the first so many buckets.
    sent: Vec<InFlight>,
    // The rest is by weight.
    is_awaited: Vec<bool>,
    unsent: Vec<Option<Tensor>>,
    had_gradient: Vec<u32>,
}

pub(crate) fn backward(
    peers: &Peers,
    device: &Device,
    model: &dyn Module,
    pass: Result<BackwardPass>,
) -> Result<Gradients> {
    let weights = weights(model);
    let numbers: HashMap<_, _> = weights.iter().enumerate().map(|(number, it)| (it.param.id(), number)).collect();
    let mut ready_order = vec![0; weights.len()];
    let order = pass.iter().flat_map(BackwardPass::order).filter_map(|id| numbers.get(&id));
    order.zip(1..).for_each(|(&weight, position)| ready_order[weight] = position);
    let is_awaited = ready_order.iter().map(|&position| position > 0).collect();

    // A rank that runs out of memory sends this in place of the buckets that it has not sent.
    let elements: usize = weights.iter().map(|weight| weight.layout.shape.count().next_multiple_of(4)).sum();
    let spare_buffer = Tensor::zeros([elements.min(peers.capacity)], DType::F32, device);
    let fits = if weights.len() <= MAX_NUMBERS { Ok(()) } else { Err(Error::invalid("too many weights to average")) };
    let ready = pass.as_ref().map_err(Clone::clone).and(spare_buffer.check()).and(fits);
    let layouts = fingerprint(Vec::from_iter(weights.iter().map(|it| (&it.layout.shape[..], &it.layout.strides[..]))));
    let call = format!("backward on {} weights of {elements} values, with shapes {layouts:x}", weights.len());
    let ready_order = peers.control.vote(&call, ready.map(|()| ready_order))?;

    let mut used: Vec<_> = (0..weights.len()).zip(ready_order).filter(|&(_, position)| position > 0).collect();
    used.sort_by_key(|&(_, position)| position);
    let buckets = Bucket::fill(used.into_iter().map(|(weight, _)| (weight, weights[weight].layout)), peers.capacity);
    let (unsent, had_gradient) = (vec![None; weights.len()], vec![0; weights.len()]);
    let mut reduction = Reduction { peers, device, buckets, sent: Vec::new(), is_awaited, unsent, had_gradient };
    let local = pass?.run(|id, gradient| numbers.get(&id).map_or(Ok(()), |&weight| reduction.take(weight, gradient)));
    let local = local.and_then(|local| reduction.send_full_buckets().map(|()| local));
    reduction.finish(local, spare_buffer, &weights)
}

fn weights(model: &dyn Module) -> Vec<Weight> {
    let mut seen = HashSet::new();
    let params = model.parameters().into_iter().map(|(_, param)| param);
    let describe = |param: Param| {
        let value = param.tensor();
        Weight { layout: value.layout().packed(), dtype: value.dtype(), param }
    };
    params.filter(|param| param.is_trainable() && seen.insert(param.id())).map(describe).collect()
}

impl Reduction<'_> {
    fn take(&mut self, weight: usize, gradient: &mut Option<Tensor>) -> Result<()> {
        self.had_gradient[weight] = gradient.is_some().into();
        (self.is_awaited[weight], self.unsent[weight]) = (false, gradient.take());
        self.send_full_buckets()
    }

    fn send_full_buckets(&mut self) -> Result<()> {
        while let Some(bucket) = self.buckets.get(self.sent.len())
            && !bucket.members.iter().rev().any(|&(weight, _)| self.is_awaited[weight])
        {
            self.peers.control.check()?;
            let in_flight = Place { phase: Phase::Backward, ..Place::here() }.enter(|| {
                let flat = bucket.pack(&mut self.unsent, 1.0 / self.peers.size as f32, self.device);
                flat.check().map(|()| self.peers.exchange.start(flat, self.peers.pieces(bucket.len).collect(), true))
            });
            self.sent.push(in_flight?);
        }
        Ok(())
    }

    /// `local` has the gradients that are no weight's, or the error that ended the pass.
    fn finish(self, local: Result<Gradients>, spare_buffer: Tensor, weights: &[Weight]) -> Result<Gradients> {
        let Self { peers, buckets, mut sent, had_gradient, .. } = self;
        let remaining = buckets[sent.len()..].iter().flat_map(|bucket| peers.pieces(bucket.len));
        let remaining: Vec<_> = remaining.map(|piece| 0..piece.len()).collect();
        if !remaining.is_empty() {
            sent.push(peers.exchange.start(spare_buffer, remaining, true));
        }
        // Each is waited for, so that after an error too all the memory is free.
        let flats: Vec<_> = sent.into_iter().map(InFlight::wait).collect();
        let flats = flats.into_iter().collect::<Result<Vec<_>>>()?;
        let averaged = local.and_then(|mut gradients| {
            for (weight, gradient) in buckets.iter().zip(flats).flat_map(|(bucket, flat)| bucket.unpack(flat)) {
                gradients.insert(&weights[weight].param, gradient.cast(weights[weight].dtype));
            }
            gradients.check().map(|()| gradients)
        });
        let own = averaged.as_ref().map(|_| had_gradient).map_err(Clone::clone);
        let (had_gradient, mut gradients) = (peers.control.vote("the end of backward", own)?, averaged?);
        for (weight, _) in weights.iter().zip(had_gradient).filter(|&(_, had)| had == 0) {
            drop(gradients.remove(&weight.param));
        }
        Ok(gradients)
    }
}
