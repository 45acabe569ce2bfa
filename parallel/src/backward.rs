//! A backward pass that averages gradients over the ranks while it runs. See Note [Votes around collectives].
//!
//! The opening vote says how late each weight's gradient is final on any rank, so all fill the same buckets and send
//! them in the same order, though their graphs may differ. The closing vote says which weights got a gradient.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use ebbtide_autograd::{BackwardPass, Gradients, Param, Tensor};
use ebbtide_device::{DType, Device, Error, Layout, Phase, Place, Result};
use ebbtide_nn::Module;

use crate::{
    bucket::Bucket,
    exchange::{InFlight, Spare},
    fingerprint::fingerprint,
    message::MAX_NUMBERS,
    peers::Peers,
};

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
    spare: Arc<Spare>,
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

    let elements: usize = weights.iter().map(|weight| weight.layout.shape.count().next_multiple_of(4)).sum();
    let spare = Spare::new(elements.min(peers.capacity), device);
    let fits = if weights.len() <= MAX_NUMBERS { Ok(()) } else { Err(Error::invalid("too many weights to average")) };
    let ready = pass.as_ref().map_err(Clone::clone).and(spare.clone()).and(fits);
    let layouts = fingerprint(Vec::from_iter(weights.iter().map(|it| (&it.layout.shape[..], &it.layout.strides[..]))));
    let call = format!("backward on {} weights of {elements} values, with shapes {layouts:x}", weights.len());
    let ready_order = peers.control.vote(&call, ready.map(|()| ready_order))?;

    let mut used: Vec<_> = (0..weights.len()).zip(ready_order).filter(|&(_, position)| position > 0).collect();
    used.sort_by_key(|&(_, position)| position);
    let buckets = Bucket::fill(used.into_iter().map(|(weight, _)| (weight, weights[weight].layout)), peers.capacity);
    let (unsent, had_gradient) = (vec![None; weights.len()], vec![0; weights.len()]);
    let mut reduction =
        Reduction { peers, device, buckets, spare: spare?, sent: Vec::new(), is_awaited, unsent, had_gradient };
    let local = pass?.run(|id, gradient| numbers.get(&id).map_or(Ok(()), |&weight| reduction.take(weight, gradient)));
    let local = local.and_then(|local| reduction.send_full_buckets().map(|()| local));
    reduction.finish(local, &weights)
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
            let place = Place { phase: Phase::Backward, ..Place::here() };
            let flat = place.clone().enter(|| bucket.pack(&mut self.unsent, 1.0 / self.peers.size as f32, self.device));
            flat.check()?;
            self.sent.push(place.enter(|| self.start(bucket, Ok(flat))));
        }
        Ok(())
    }

    fn start(&self, bucket: &Bucket, flat: Result<Tensor>) -> InFlight {
        self.peers.exchange.start(flat, self.peers.pieces(bucket.len).collect(), true, Some(self.spare.clone()))
    }

    /// `local` has the gradients that are no weight's, or the error that ended the pass.
    fn finish(mut self, local: Result<Gradients>, weights: &[Weight]) -> Result<Gradients> {
        if let Err(error) = &local {
            let owed = self.buckets[self.sent.len()..].iter().map(|bucket| self.start(bucket, Err(error.clone())));
            self.sent.extend(owed.collect::<Vec<_>>());
        }
        let Self { peers, buckets, spare, sent, had_gradient, .. } = self;
        // Each is waited for, so that after an error too all the memory is free.
        let flats: Vec<_> = sent.into_iter().map(InFlight::wait).collect();
        drop(spare);
        if let Some(ended) =
            flats.iter().find_map(|flat| flat.as_ref().err().filter(|it| matches!(it, Error::JobEnded(_))))
        {
            return Err(ended.clone());
        }
        let flats = flats.into_iter().collect::<Result<Vec<_>>>();
        let averaged = local.and_then(|mut gradients| {
            for (weight, gradient) in buckets.iter().zip(flats?).flat_map(|(bucket, flat)| bucket.unpack(flat)) {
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
