//! Jobs that run on threads of their own, and whose results come back in the order of the requests.
//!
//! Each job has its own reply channel, so the workers' timing cannot change what the consumer sees.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::{self, JoinHandle};

use ebbtide_device::{Error, Result};
use parking_lot::Mutex;

/// How many batches are requested beyond the one that the consumer has.
pub(crate) const BATCHES_AHEAD: usize = 2;

/// A job's panic travels to the consumer, who would otherwise wait for ever.
type Reply<T> = thread::Result<T>;

/// Dropping it waits only for the jobs that are running.
pub(crate) struct Prefetcher<Job, T> {
    pending: VecDeque<Receiver<Reply<T>>>,
    // Declared before `workers`, so that it closes first and wakes the idle ones.
    jobs: Sender<(Job, SyncSender<Reply<T>>)>,
    workers: Workers,
}

impl<Job: Send + 'static, T: Send + 'static> Prefetcher<Job, T> {
    /// Starts up to `threads` threads, and no more than batches of `batch` jobs can keep busy.
    pub fn start(threads: usize, batch: usize, run: Arc<dyn Fn(Job) -> T + Send + Sync>) -> Result<Self> {
        if threads == 0 {
            return Err(Error::Loader("it takes at least one thread".into()));
        }
        let (jobs, queue) = mpsc::channel();
        let queue = Arc::new(Mutex::new(queue));
        let mut prefetcher = Self { pending: VecDeque::new(), jobs, workers: Workers::default() };
        for _ in 0..threads.min(batch.saturating_mul(BATCHES_AHEAD)) {
            let (run, queue, stopping) = (run.clone(), queue.clone(), prefetcher.workers.stopping.clone());
            let work = move || {
                let take = || queue.lock().recv().ok().filter(|_| !stopping.load(Ordering::Relaxed));
                while let Some((job, reply)) = take() {
                    // Nobody listens once another job of the batch has failed.
                    reply.send(panic::catch_unwind(AssertUnwindSafe(|| run(job)))).ok();
                }
            };
            let thread = thread::Builder::new().name("ebbtide-loader".into()).spawn(work);
            let thread = thread.map_err(|cause| Error::Loader(format!("a thread did not start ({cause})")))?;
            prefetcher.workers.threads.push(thread);
        }
        Ok(prefetcher)
    }
}

impl<Job, T> Prefetcher<Job, T> {
    pub fn request(&mut self, job: Job) {
        let (reply, pending) = mpsc::sync_channel(1);
        self.jobs.send((job, reply)).expect("the workers outlive the requests");
        self.pending.push_back(pending);
    }

    /// The number of results that were requested and not yet taken.
    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    /// The oldest `count` results, each awaited when it is read. Those that are left unread are thrown away.
    pub fn take(&mut self, count: usize) -> impl Iterator<Item = T> {
        self.pending.drain(..count).map(|reply| {
            reply.recv().expect("every job is answered").unwrap_or_else(|panic| panic::resume_unwind(panic))
        })
    }
}

#[derive(Default)]
struct Workers {
    stopping: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Relaxed);
        for thread in self.threads.drain(..) {
            thread.join().ok();
        }
    }
}
