//! Standard output and standard error, whose readers may have left early, as `head` does.

use std::{
    io::{ErrorKind, Write, stdout},
    sync::atomic::{AtomicBool, Ordering},
};

static IS_MUTED: AtomicBool = AtomicBool::new(false);

/// Leaves notes and progress to another process, which has the same to say.
pub fn mute() {
    IS_MUTED.store(true, Ordering::Relaxed);
}

pub fn is_muted() -> bool {
    IS_MUTED.load(Ordering::Relaxed)
}

/// Any other failure means that the result is lost, so it ends the process.
pub fn show(text: &str) {
    if let Err(error) = stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush())
        && error.kind() != ErrorKind::BrokenPipe
    {
        tell!("error: cannot write to standard output: {error}");
        std::process::exit(1);
    }
}

/// `println!` through [`show`].
macro_rules! say {
    ($($text:tt)*) => {
        $crate::output::show(&(format!($($text)*) + "\n"))
    };
}
pub(crate) use say;

/// `eprintln!` that ignores a failure: Ctrl-C also ends a `tee` that reads it, and the work must still get to save.
macro_rules! tell {
    ($($text:tt)*) => {{
        use std::io::Write;
        writeln!(std::io::stderr(), $($text)*).ok();
    }};
}
pub(crate) use tell;

/// [`tell!`], unless this process is [muted](mute).
macro_rules! note {
    ($($text:tt)*) => {
        if !$crate::output::is_muted() {
            $crate::output::tell!($($text)*)
        }
    };
}
pub(crate) use note;
