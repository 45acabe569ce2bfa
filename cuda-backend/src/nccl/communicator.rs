//! One rank's end of NCCL. No call blocks, so every wait can notice that the job has ended.

use std::{
    ffi::{CStr, c_int, c_void},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicPtr, Ordering},
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::Duration,
};

use cudarc::driver::{result, sys};
use ebbtide_device::{DType, Error, Result};
use parking_lot::Mutex;

use crate::{
    libraries::nccl::{self, Config, Handle, Nccl, Status, UniqueId},
    stream::{During, Stream},
};

const SUCCESS: Status = 0;
const IN_PROGRESS: Status = 7;
const SUM: c_int = 0;
const ROOT: c_int = 0;
const UINT8: c_int = 1;
const INT32: c_int = 2;
const FLOAT32: c_int = 7;

const POLL: Duration = Duration::from_micros(20);
const WATCH: Duration = Duration::from_millis(50);
/// An abort stops the card's kernels at once. Its cleaning up can wait on a rank that will never answer.
const LONGEST_ABORT: Duration = Duration::from_secs(5);
/// The driver's own default. A device lowers it to save memory, and NCCL's kernels do use a stack.
const STACK_BYTES: usize = 1024;

/// A card's connection to the other ranks' cards. Make it and use it on one thread: NCCL keeps state there.
pub struct Communicator {
    shared: Arc<Shared>,
    /// Asks the watcher to abort, and hears when it has.
    watcher: Mutex<Option<(Sender<()>, Receiver<Status>)>>,
    stream: Stream,
}

struct Shared {
    nccl: &'static Nccl,
    /// Null once it is aborted. NCCL allows one call at a time.
    handle: Mutex<AtomicPtr<c_void>>,
    check_job: Box<dyn Fn() -> Result<()> + Send + Sync>,
}

impl Communicator {
    /// Loads NCCL, and gives what rank 0 must tell the others. They get zeros.
    pub fn id(rank: usize) -> Result<[u8; 128]> {
        let (nccl, mut id) = (nccl::require()?, UniqueId([0; 128]));
        if rank == 0 {
            // SAFETY: it fills the id.
            check(nccl, unsafe { (nccl.unique_id)(&mut id) })?;
        }
        Ok(id.0)
    }

    /// Waits for all the ranks. This wait and every later one ends when `check_job` gives an error.
    pub fn new(
        ordinal: usize,
        id: [u8; 128],
        [rank, size]: [usize; 2],
        check_job: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        // NCCL takes the card from the current context.
        let (nccl, stream) = (nccl::require()?, Stream::new(ordinal as i32)?);
        // The limit is never lowered, since graphs count on it.
        if result::ctx::get_limit(sys::CUlimit::CU_LIMIT_STACK_SIZE).during("cuCtxGetLimit")? < STACK_BYTES {
            result::ctx::set_limit(sys::CUlimit::CU_LIMIT_STACK_SIZE, STACK_BYTES).during("cuCtxSetLimit")?;
        }
        let shared = Arc::new(Shared { nccl, handle: Mutex::default(), check_job: Box::new(check_job) });
        let (mut config, slot) = (Config::NOT_BLOCKING, shared.handle.lock());
        // SAFETY: the slot lives until the abort, and the configuration until the start has ended.
        let status = unsafe { (nccl.init)(slot.as_ptr(), size as c_int, UniqueId(id), rank as c_int, &mut config) };
        drop(slot);
        let ((ask, asked), (answer, answered), watched) = (mpsc::channel(), mpsc::channel(), shared.clone());
        thread::spawn(move || answer.send(watched.watch(&asked)));
        let this = Self { shared, watcher: Mutex::new(Some((ask, answered))), stream };
        check(nccl, status).and_then(|_| this.wait(|| Ok(true))).map(|()| this)
    }

    /// Sums or broadcasts in place after `written`, and waits. On an error too, the card has let go of the memory.
    ///
    /// # Safety
    /// The elements are mapped, nothing else uses them after `written`, and that event is alive.
    pub(super) unsafe fn exchange(
        &self,
        address: u64,
        count: usize,
        dtype: DType,
        sums: bool,
        written: sys::CUevent,
    ) -> Result<()> {
        let (nccl, stream, data) = (self.shared.nccl, self.stream.raw(), address as *mut c_void);
        let (call, count, kind, argument) = match (sums, dtype) {
            (false, _) => (nccl.broadcast, count * dtype.size(), UINT8, ROOT),
            (true, DType::F32) => (nccl.all_reduce, count, FLOAT32, SUM),
            (true, DType::I32) => (nccl.all_reduce, count, INT32, SUM),
            (true, other) => panic!("ranks sum f32 or i32, not {other}"),
        };
        // SAFETY: the caller vouches for the memory and the event, and the stream is ours.
        let run = || unsafe {
            result::stream::wait_event(stream, written, sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT)
                .during("cuStreamWaitEvent")?;
            self.shared.call(|handle| call(data, data, count, kind, argument, handle, stream))?;
            self.wait(|| match sys::cuStreamQuery(stream) {
                sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
                status => status.during("cuStreamQuery").map(|()| true),
            })
        };
        run().inspect_err(|_| {
            self.abort();
            let _ = self.stream.wait();
        })
    }

    /// Until NCCL has enqueued the last call, and after that until `is_done`.
    fn wait(&self, is_done: impl Fn() -> Result<bool>) -> Result<()> {
        while !(self.shared.is_enqueued()? && is_done()?) {
            thread::sleep(POLL);
        }
        // An aborted kernel ends too, with the wrong result.
        self.shared.is_enqueued().map(drop)
    }

    fn abort(&self) {
        if let Some((ask, answered)) = self.watcher.lock().take() {
            drop(ask);
            let _ = answered.recv_timeout(LONGEST_ABORT);
        }
    }
}

impl Drop for Communicator {
    /// Nothing is in flight, and unlike `ncclCommDestroy` an abort needs no other rank.
    fn drop(&mut self) {
        self.abort();
    }
}

impl Shared {
    /// Whether the call is complete.
    fn call(&self, call: impl FnOnce(Handle) -> Status) -> Result<bool> {
        let slot = self.handle.lock();
        (self.check_job)()?;
        match slot.load(Ordering::Relaxed) {
            handle if handle.is_null() => Err(Error::Driver("NCCL has been aborted".into())),
            handle => check(self.nccl, call(handle)),
        }
    }

    fn is_enqueued(&self) -> Result<bool> {
        let mut state = SUCCESS;
        // SAFETY: the handle is alive, and it writes one status.
        self.call(|handle| unsafe { (self.nccl.state)(handle, &mut state) })?;
        check(self.nccl, state)
    }

    /// Aborts when the job ends, or when `asked` closes. It has a thread of its own because any call to the driver can
    /// block behind one, such as loading a kernel, that itself waits for a collective with a lost rank.
    fn watch(&self, asked: &Receiver<()>) -> Status {
        while asked.recv_timeout(WATCH) == Err(RecvTimeoutError::Timeout) && (self.check_job)().is_ok() {}
        let handle = self.handle.lock().swap(ptr::null_mut(), Ordering::Relaxed);
        // SAFETY: this is the handle's last use, and NCCL does nothing with a null one.
        unsafe { (self.nccl.abort)(handle) }
    }
}

/// Whether the call is complete.
fn check(nccl: &Nccl, status: Status) -> Result<bool> {
    if matches!(status, SUCCESS | IN_PROGRESS) {
        return Ok(status == SUCCESS);
    }
    // SAFETY: both give strings of NCCL's own that last, and the second ignores its handle.
    let [meaning, detail] = unsafe {
        [(nccl.meaning)(status), (nccl.last_error)(ptr::null_mut())].map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    Err(Error::Driver(format!("NCCL failed with {meaning}. {detail}").trim_end().into()))
}
