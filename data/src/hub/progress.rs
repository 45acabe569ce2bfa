//! An occasional line on how far a slow download has got.

use std::time::Instant;

use super::settings::Settings;

pub(super) struct Progress<'a> {
    name: &'a str,
    settings: &'a Settings,
    last_told: Instant,
}

impl<'a> Progress<'a> {
    pub fn new(name: &'a str, settings: &'a Settings) -> Self {
        Self { name, settings, last_told: Instant::now() }
    }

    pub fn reach(&mut self, bytes: u64, total: Option<u64>) {
        if self.last_told.elapsed() >= self.settings.tell_every {
            let of = total.map(|total| format!(" of {}", total >> 20)).unwrap_or_default();
            (self.settings.tell)(format_args!("{}: {}{of} MiB", self.name, bytes >> 20));
            self.last_told = Instant::now();
        }
    }
}
