//! Timing on the card's own clock.

use std::time::Duration;

use cudarc::driver::{result, sys};
use ebbtide_device::Result;

use crate::stream::{During, Stream};

/// Events in the stream. They are kept for the next recording, since making one takes longer than a small kernel.
#[derive(Default)]
pub(crate) struct Clock {
    events: Vec<sys::CUevent>,
    marked: usize,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Clock {}

impl Clock {
    pub fn mark(&mut self, stream: &Stream) -> Result<()> {
        if self.marked == self.events.len() {
            self.events.push(result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT).during("cuEventCreate")?);
        }
        // SAFETY: the event and the stream are alive.
        unsafe { result::event::record(self.events[self.marked], stream.raw()) }.during("cuEventRecord")?;
        self.marked += 1;
        Ok(())
    }

    pub fn take_marks(&mut self, stream: &Stream) -> Result<Vec<Duration>> {
        let marks = &self.events[..std::mem::take(&mut self.marked)];
        stream.wait()?;
        let since_first = |&event| {
            // SAFETY: both events were recorded, and the stream has passed them.
            let milliseconds = unsafe { result::event::elapsed(marks[0], event) }.during("cuEventElapsedTime")?;
            Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
        };
        marks.iter().map(since_first).collect()
    }
}

impl Drop for Clock {
    fn drop(&mut self) {
        for &event in &self.events {
            // SAFETY: the event is ours, and is not used again.
            let _ = unsafe { result::event::destroy(event) };
        }
    }
}
