//! A bar on a terminal, and an occasional plain line in a log.

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use crate::output::{is_muted, tell};

const LINES_IN_A_LOG: u64 = 20;

pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(what: &'static str, total: usize) -> Self {
        let style = ProgressStyle::with_template("{prefix} {bar:20} {pos}/{len}, {eta} left  {msg}");
        let bar = if is_muted() { ProgressBar::hidden() } else { ProgressBar::new(total as u64) };
        Self(bar.with_prefix(what).with_style(style.expect("the template is valid")))
    }

    /// For work that was begun earlier.
    pub fn starting_at(self, done: usize) -> Self {
        self.0.set_position(done as u64);
        self.0.reset_eta();
        self
    }

    /// Takes the bar out of the way of work that prints.
    pub fn aside<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.suspend(work)
    }

    pub fn advance(&self, message: String) {
        let Self(bar) = self;
        bar.inc(1);
        let (done, total) = (bar.position(), bar.length().unwrap_or(1));
        if bar.is_hidden() && !is_muted() && (done == total || done.is_multiple_of(total.div_ceil(LINES_IN_A_LOG))) {
            let left = HumanDuration(bar.eta());
            let line = format!("{} {done}/{total}, {left:#} left  {message}", bar.prefix());
            tell!("{}", line.trim_end());
        }
        bar.set_message(message);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.abandon();
    }
}
