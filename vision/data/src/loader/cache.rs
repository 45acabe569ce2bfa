//! Decoded photos that several threads share. It decides only how long a batch takes, and never what is in it.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Error, Result, Sample};

/// So many stay even if they are past the bound, since that many are in use or on their way at a time.
const FEWEST: usize = 4;

type Slot = OnceLock<Result<Sample>>;

/// The photo that was last asked for longest ago is the first to go.
pub(super) struct Cache {
    load: Arc<dyn Fn(usize) -> Result<Sample> + Send + Sync>,
    /// Of each photo.
    bytes: Vec<usize>,
    most_bytes: usize,
    held: Mutex<Held>,
    decoders: ThreadPool,
}

#[derive(Default)]
struct Held {
    /// With the time of each one's last use.
    slots: HashMap<usize, (Arc<Slot>, u64)>,
    by_time: BTreeMap<u64, usize>,
    bytes: usize,
}

impl Cache {
    pub fn new(
        bytes: Vec<usize>,
        most_bytes: usize,
        threads: Option<usize>,
        load: impl Fn(usize) -> Result<Sample> + Send + Sync + 'static,
    ) -> Result<Self> {
        // After a panic the slot is still empty, so `get` meets the same panic and takes it to the consumer.
        let decoders = ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).panic_handler(drop);
        let decoders = decoders.thread_name(|_| "ebbtide-decoder".into()).build();
        let decoders = decoders.map_err(|cause| Error::Loader(format!("a thread did not start ({cause})")))?;
        Ok(Self { load: Arc::new(load), bytes, most_bytes, held: Mutex::default(), decoders })
    }

    pub fn get(&self, photo: usize) -> Result<Sample> {
        self.slot(photo).0.get_or_init(|| (self.load)(photo)).clone()
    }

    /// Starts decoding it on another thread, unless it is there.
    pub fn prefetch(&self, photo: usize) {
        let (slot, true) = self.slot(photo) else { return };
        let (slot, load) = (Arc::downgrade(&slot), self.load.clone());
        self.decoders.spawn_fifo(move || {
            if let Some(slot) = slot.upgrade() {
                slot.get_or_init(|| load(photo));
            }
        });
    }

    /// Also says whether it is new.
    fn slot(&self, photo: usize) -> (Arc<Slot>, bool) {
        let held = &mut *self.held.lock();
        let now = held.by_time.last_key_value().map_or(0, |(time, _)| time + 1);
        held.by_time.insert(now, photo);
        if let Some((slot, time)) = held.slots.get_mut(&photo) {
            held.by_time.remove(&mem::replace(time, now));
            return (slot.clone(), false);
        }
        held.bytes += self.bytes[photo];
        while held.bytes > self.most_bytes && held.by_time.len() > FEWEST {
            let (_, oldest) = held.by_time.pop_first().expect("there are several");
            held.slots.remove(&oldest);
            held.bytes -= self.bytes[oldest];
        }
        let slot = Arc::<Slot>::default();
        held.slots.insert(photo, (slot.clone(), now));
        (slot, true)
    }
}
