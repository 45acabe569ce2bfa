use std::{collections::HashSet, fmt};

use ebbtide_autograd::{BackwardPass, Gradients, Tensor};
use ebbtide_device::{DType, Device, DeviceKind, Result};
use ebbtide_nn::{Module, keep_seeds_by_rank};
use ebbtide_open::OpenDevice;

use crate::{backward::backward, launcher::Launch, options::WorldOptions, peers::Peers};

/// The processes that train one model together, as one of them sees it. Each is a *rank*.
///
/// All ranks must make the same calls in the same order, and each call waits for all of them. While the job lasts, it
/// gives `Ok` on every rank or on none:
/// - A rank that fails, such as for memory, gets its own error, and the others get
///   [`Error::RankFailed`](ebbtide_device::Error::RankFailed). All are still in step.
/// - If a rank is killed, falls silent, drops its `World` or makes another call than the rest, this call and all later
///   ones give [`Error::JobEnded`](ebbtide_device::Error::JobEnded).
///
/// A world of one opens no socket, starts no thread and loads no library.
pub struct World {
    device: Device,
    peers: Option<Peers>,
}

impl World {
    /// Meets the ranks that torchrun, mpirun or srun has started. A process that none of them started is alone.
    pub fn join() -> Result<Self> {
        Self::join_with(WorldOptions::default())
    }

    /// Like [`join`](Self::join), with another device, time limit or bucket size.
    pub fn join_with(options: WorldOptions) -> Result<Self> {
        if let Some(launch) = Launch::of_this_process()? {
            let (peers, device) = Peers::join(&launch, &options)?;
            return Ok(Self { device, peers: Some(peers) });
        }
        let device = match options.device {
            None => Device::best()?,
            Some(DeviceKind::Cuda) => Device::cuda(0)?,
            Some(DeviceKind::Cpu) => Device::cpu()?,
            Some(_) => Device::dry(),
        };
        Ok(Self { device, peers: None })
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.peers.as_ref().map_or(0, |peers| peers.control.rank)
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.peers.as_ref().map_or(1, |peers| peers.size)
    }

    /// Where this rank's model and tensors belong.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Gives every rank the weights and the state, such as running statistics, that `model` has on rank 0.
    ///
    /// Dropout's generators stay each rank's own, so a model that is built from a seed for each rank gets other masks on
    /// each.
    #[track_caller]
    pub fn broadcast(&self, model: &dyn Module) -> Result<()> {
        let Some(peers) = &self.peers else { return Ok(()) };
        let (mut params, mut seen) = (model.parameters(), HashSet::new());
        params.retain(|(_, param)| seen.insert(param.id()));
        self.expect_own("broadcast", params.iter().map(|(_, param)| param.tensor()));
        peers.exclusively(|| {
            peers.agree(&format!("broadcast of {} parameters", params.len()), Ok(()))?;
            params.iter().try_for_each(|(name, param)| {
                peers.collective(&format!("broadcast of `{name}`"), param.tensor(), false, |value| param.set(value))
            })
        })
    }

    /// The gradients of `loss`, with those of `model`'s weights averaged over the ranks, and the same on each bit for
    /// bit. They are sent in buckets while backward still runs. Among several ranks it waits for the device.
    ///
    /// A weight that only some ranks use counts as zeros on the others, and one that none uses gets no gradient. Those
    /// of tracked inputs, and of weights outside `model`, stay this rank's own.
    #[track_caller]
    pub fn backward(&self, model: &dyn Module, loss: Tensor) -> Result<Gradients> {
        self.backward_onto(model, loss, Gradients::default())
    }

    /// Like [`backward`](Self::backward), for the last part of a batch. `earlier` has the other parts' gradients, from
    /// [`Tensor::backward_onto`], which sends nothing. The ranks need not have equally many parts.
    #[track_caller]
    pub fn backward_onto(&self, model: &dyn Module, loss: Tensor, earlier: Gradients) -> Result<Gradients> {
        let Some(peers) = &self.peers else { return loss.backward_onto(earlier) };
        self.expect_own("backward", model.parameters().iter().map(|(_, param)| param.tensor()));
        keep_seeds_by_rank(model);
        let pass = BackwardPass::new(loss, earlier);
        peers.exclusively(|| backward(peers, &self.device, model, pass))
    }

    /// The sum over the ranks of a float or `i32` tensor, off the tape. Floats are added in `f32`.
    #[track_caller]
    pub fn all_reduce(&self, tensor: Tensor) -> Result<Tensor> {
        let is_number = tensor.dtype().is_float() || tensor.dtype() == DType::I32;
        assert!(is_number, "all_reduce needs floats or i32, got {tensor:?}");
        let Some(peers) = &self.peers else { return tensor.check().map(|()| tensor.detach()) };
        self.expect_own("all_reduce", [tensor.clone()]);
        peers.exclusively(|| peers.collective("all_reduce", tensor.detach(), true, Ok))
    }

    /// Whether `flag` is true on any rank, such as a wish to stop. It does not involve the device.
    #[track_caller]
    pub fn any(&self, flag: bool) -> Result<bool> {
        let Some(peers) = &self.peers else { return Ok(flag) };
        peers.exclusively(|| peers.control.vote("any", Ok(vec![flag.into()]))).map(|most| most.contains(&1))
    }

    /// Gives `outcome` back if it is `Ok` on every rank, and otherwise an error on every rank. Put it around what may
    /// fail on one rank alone, such as loading a batch, if the loop is to go on after that.
    ///
    /// An error reaches the others in whichever call they make next.
    #[track_caller]
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        let Some(peers) = &self.peers else { return outcome };
        peers.exclusively(|| peers.agree("agree or barrier", outcome))
    }

    /// Waits until every rank is here, for however long they are busy. It does not wait for their devices.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.agree(Ok(()))
    }

    /// For tests: how many buckets and tensors have been exchanged.
    #[doc(hidden)]
    pub fn exchanged(&self) -> usize {
        self.peers.as_ref().map_or(0, |peers| peers.exchange.finished())
    }

    #[track_caller]
    fn expect_own(&self, call: &str, tensors: impl IntoIterator<Item = Tensor>) {
        if let Some(stray) = tensors.into_iter().find(|tensor| *tensor.device() != self.device) {
            panic!("{call} got {stray:?}, which is not on the world's own device");
        }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {} on {:?}", self.rank(), self.size(), self.device)
    }
}
