//! The thread that runs collectives, one at a time and in the order in which they were started.
//!
//! It owns each tensor meanwhile, and runs the collective as a kernel that updates it. So only the block that is being
//! sent is pinned: those that wait their turn, and those that are done, move like any other.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
        mpsc::{self, Receiver, Sender},
    },
    thread::{self, JoinHandle},
};

use ebbtide_autograd::{Call, Tensor, off_the_tape};
use ebbtide_cuda::nccl::{Collective, Communicator, Written};
use ebbtide_device::{DType, Device, DeviceKind, Error, Place, Result, Secured};
use parking_lot::Mutex;

use crate::{control::Control, tcp_collective::TcpCollective};

pub(crate) struct Exchange {
    control: Arc<Control>,
    /// Empty only while it is dropped.
    worker: Option<(Sender<Job>, JoinHandle<()>)>,
    finished: Arc<AtomicUsize>,
}

/// What a rank that has run out of memory sends in place of its own values, so that the others are not left waiting.
pub(crate) struct Spare {
    /// Empty while it is being sent.
    tensor: Mutex<Option<Tensor>>,
    _held: Secured,
}

struct Job {
    tensor: Result<Tensor>,
    spare: Option<Arc<Spare>>,
    pieces: Vec<Range<usize>>,
    sums: bool,
    written: Written,
    place: Place,
    reply: Sender<Result<Tensor>>,
}

pub(crate) struct InFlight(Receiver<Result<Tensor>>);

impl Spare {
    pub fn new(elements: usize, device: &Device) -> Result<Arc<Self>> {
        let tensor = Tensor::zeros([elements], DType::F32, device).exclusive();
        Ok(Arc::new(Self { _held: tensor.hold_on_device()?, tensor: Mutex::new(Some(tensor)) }))
    }
}

impl Exchange {
    /// Over NCCL on this card, or else over TCP.
    pub fn connect(control: &Arc<Control>, size: usize, card: Option<usize>) -> Result<Self> {
        let ((jobs, queue), (connected, connection)) = (mpsc::channel::<Job>(), mpsc::channel());
        let finished = Arc::new(AtomicUsize::new(0));
        let (own_control, counter) = (control.clone(), finished.clone());
        let work = move || {
            let communicator = card.map(|card| connect_card(&own_control, size, card)).transpose();
            connected.send(communicator.as_ref().map(drop).map_err(Clone::clone)).ok();
            let Ok(communicator) = communicator else { return };
            for job in queue {
                job.run(&own_control, communicator.as_ref());
                counter.fetch_add(1, Ordering::Relaxed);
            }
        };
        let thread = thread::Builder::new().name("ebbtide-collectives".into()).spawn(work);
        let thread = thread.map_err(|cause| Error::Unavailable(format!("a thread did not start: {cause}")))?;
        let exchange = Self { control: control.clone(), worker: Some((jobs, thread)), finished };
        connection.recv().expect("the thread answers").map(|()| exchange)
    }

    /// Sums each piece of a dense `f32` or `i32` tensor that nobody else holds, or else takes rank 0's. Every rank must
    /// start pieces of the same lengths in the same order, so a failure here ends the job. But if there is no tensor, or no
    /// room to bring it back from the host, a `spare` goes in its place, and the result is that error.
    pub fn start(
        &self,
        tensor: Result<Tensor>,
        pieces: Vec<Range<usize>>,
        sums: bool,
        spare: Option<Arc<Spare>>,
    ) -> InFlight {
        let (written, (reply, result)) = (Written::default(), mpsc::channel());
        let tensor = tensor.map(|tensor| match tensor.device().kind() {
            DeviceKind::Cuda => Call::new(tensor.device(), written.clone()).update(tensor).run(),
            _ => tensor,
        });
        let (jobs, _) = self.worker.as_ref().expect("it is not being dropped");
        jobs.send(Job { tensor, spare, pieces, sums, written, place: Place::current(), reply })
            .expect("the thread lives");
        InFlight(result)
    }

    pub fn finished(&self) -> usize {
        self.finished.load(Ordering::Relaxed)
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.control.leave();
        if let Some((jobs, thread)) = self.worker.take() {
            drop(jobs);
            thread.join().ok();
        }
    }
}

impl InFlight {
    pub fn wait(self) -> Result<Tensor> {
        self.0.recv().expect("every job is answered")
    }
}

impl Job {
    fn run(self, control: &Arc<Control>, communicator: Option<&Arc<Communicator>>) {
        let Self { tensor, spare, pieces, sums, written, place, reply } = self;
        let exchange = |tensor: Tensor, elements, written: &Written| {
            control.check()?;
            let call = match communicator.cloned() {
                Some(communicator) => {
                    Call::new(tensor.device(), Collective { communicator, written: written.clone(), elements, sums })
                }
                None => Call::new(tensor.device(), TcpCollective { control: control.clone(), elements, sums }),
            };
            let tensor = call.update(tensor).run();
            tensor.check().map(|()| tensor)
        };
        // The outer error ends the job, and the inner one is this rank's own.
        let take_part = |own: Result<Tensor>, piece: Range<usize>| {
            let error = match own.map(|tensor| exchange(tensor, piece.clone(), &written)) {
                Err(error) | Ok(Err(error @ Error::OutOfMemory(_))) => error,
                Ok(outcome) => return outcome.map(Ok),
            };
            let Some(spare) = &spare else { return Err(error) };
            let mut slot = spare.tensor.lock();
            let tensor = slot.take().ok_or_else(|| error.clone())?;
            *slot = Some(exchange(tensor, 0..piece.len(), &Written::default())?);
            Ok(Err(error))
        };
        let result = place.enter(|| off_the_tape(|| pieces.into_iter().try_fold(tensor, take_part)));
        // The caller counts on the memory being free once it has the reply.
        drop(spare);
        reply.send(result.unwrap_or_else(|error| Err(control.end_after(&error)))).ok();
    }
}

fn connect_card(control: &Arc<Control>, size: usize, card: usize) -> Result<Arc<Communicator>> {
    let id = control.vote("NCCL's start", Communicator::id(control.rank).map(|id| id.map(u32::from).into()))?;
    let (id, job) = (std::array::from_fn(|at| id.get(at).map_or(0, |&byte| byte as u8)), control.clone());
    let communicator = Communicator::new(card, id, [control.rank, size], move || job.check());
    communicator.map(Arc::new).map_err(|error| control.end_after(&error))
}
