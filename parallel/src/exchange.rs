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
use ebbtide_device::{DeviceKind, Error, Place, Result};

use crate::{control::Control, tcp_collective::TcpCollective};

pub(crate) struct Exchange {
    control: Arc<Control>,
    /// Empty only while it is dropped.
    worker: Option<(Sender<Job>, JoinHandle<()>)>,
    finished: Arc<AtomicUsize>,
}

struct Job {
    tensor: Tensor,
    pieces: Vec<Range<usize>>,
    sums: bool,
    written: Written,
    place: Place,
    reply: Sender<Result<Tensor>>,
}

pub(crate) struct InFlight(Receiver<Result<Tensor>>);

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
    /// start pieces of the same lengths in the same order, so a failure here ends the job.
    pub fn start(&self, mut tensor: Tensor, pieces: Vec<Range<usize>>, sums: bool) -> InFlight {
        let (written, (reply, result)) = (Written::default(), mpsc::channel());
        if tensor.device().kind() == DeviceKind::Cuda {
            tensor = Call::new(tensor.device(), written.clone()).update(tensor).run();
        }
        let (jobs, _) = self.worker.as_ref().expect("it is not being dropped");
        jobs.send(Job { tensor, pieces, sums, written, place: Place::current(), reply }).expect("the thread lives");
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
        let Self { tensor, pieces, sums, written, place, reply } = self;
        let exchange = |tensor: Tensor, elements| {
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
        let result = place.enter(|| off_the_tape(|| pieces.into_iter().try_fold(tensor, exchange)));
        reply.send(result.map_err(|error| control.end_after(&error))).ok();
    }
}

fn connect_card(control: &Arc<Control>, size: usize, card: usize) -> Result<Arc<Communicator>> {
    let id = control.vote("NCCL's start", Communicator::id(control.rank).map(|id| id.map(u32::from).into()))?;
    let (id, job) = (std::array::from_fn(|at| id.get(at).map_or(0, |&byte| byte as u8)), control.clone());
    let communicator = Communicator::new(card, id, [control.rank, size], move || job.check());
    communicator.map(Arc::new).map_err(|error| control.end_after(&error))
}
