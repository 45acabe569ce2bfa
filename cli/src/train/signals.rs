//! Ctrl-C and SIGTERM, as a request to save and stop.

use std::{
    ffi::c_int,
    sync::{Arc, OnceLock},
    thread,
    time::{Duration, Instant},
};

use ebbtide::{Error, Result};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
    low_level::emulate_default_handler,
};

use crate::output::note;

/// Wrappers such as `timeout` deliver one request twice: to the process, and to its group.
const ECHO: Duration = Duration::from_secs(1);

pub struct StopRequest(Arc<OnceLock<(c_int, Instant)>>);

impl StopRequest {
    pub fn listen() -> Result<Self> {
        let refuse = |cause| Error::invalid(format!("cannot listen for Ctrl-C: {cause}"));
        let (mut signals, request) = (Signals::new([SIGINT, SIGTERM]).map_err(refuse)?, Self(Arc::default()));
        let first = request.0.clone();
        let listen = move || {
            for signal in &mut signals {
                if first.set((signal, Instant::now())).is_ok() {
                    note!("\nsaving after this step; Ctrl-C again quits without saving");
                } else if signal == SIGINT && first.wait().1.elapsed() > ECHO {
                    emulate_default_handler(signal).ok();
                }
            }
        };
        thread::Builder::new().name("ebbtide-signals".into()).spawn(listen).map_err(refuse)?;
        Ok(request)
    }

    pub fn is_asked(&self) -> bool {
        self.0.get().is_some()
    }

    /// Dies of the signal, so that a shell or a scheduler sees a run that was stopped, and not one that is done.
    pub fn end_process_if_asked(&self) {
        if let Some(&(signal, _)) = self.0.get() {
            emulate_default_handler(signal).ok();
        }
    }
}
