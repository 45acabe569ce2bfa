//! Ctrl-C, SIGTERM and SIGHUP, as a request to save and stop.

use std::{
    ffi::c_int,
    mem, ptr,
    sync::{Arc, OnceLock},
    thread,
    time::{Duration, Instant},
};

use ebbtide::{Error, Result};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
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
        // Under `nohup` the run is meant to outlive its terminal.
        let heeded = [SIGINT, SIGTERM].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP));
        let (mut signals, request) = (Signals::new(heeded).map_err(refuse)?, Self(Arc::default()));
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

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`. Given no new action, the call only writes the present one there.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
