//! The two files that grow as a run goes: its log, and the same for TensorBoard.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    path::PathBuf,
};

use ebbtide::{Error, Result};

use super::{History, Record, events};

const MAX_LINE_BYTES: u64 = 16 << 20;

pub struct Journal {
    history: History,
    log: Output,
    events: Output,
}

struct Output {
    file: File,
    path: PathBuf,
}

impl Journal {
    /// Cuts the log back to `step`, and writes the events anew from what is left.
    pub(super) fn open(log: PathBuf, events: PathBuf, step: usize) -> Result<Self> {
        let (log, events) = (Output::open(log)?, Output::open(events)?);
        let history = log.with(|file| cut_back(file, step))?;
        let bytes: Vec<_> = events::header().into_iter().chain(history.0.iter().flat_map(events::encode)).collect();
        events.with(|mut file| file.set_len(0).and_then(|()| file.write_all(&bytes)))?;
        Ok(Self { history, log, events })
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    pub fn add(&mut self, record: Record) -> Result<()> {
        let line = serde_json::to_string(&record).expect("a record is plain data") + "\n";
        self.log.with(|mut file| file.write_all(line.as_bytes()))?;
        self.events.with(|mut file| file.write_all(&events::encode(&record)))?;
        self.history.0.push(record);
        Ok(())
    }

    /// Waits until the log is on the disk.
    pub fn sync(&self) -> Result<()> {
        self.log.with(File::sync_data)
    }
}

impl Output {
    fn open(path: PathBuf) -> Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(&path);
        Ok(Self { file: file.map_err(|cause| Error::file(&path, cause))?, path })
    }

    fn with<T>(&self, work: impl FnOnce(&File) -> io::Result<T>) -> Result<T> {
        work(&self.file).map_err(|cause| Error::file(&self.path, cause))
    }
}

/// Keeps the whole lines up to `step`. What follows was lost with the process that wrote it.
fn cut_back(log: &File, step: usize) -> io::Result<History> {
    let (mut reader, mut history, mut kept_bytes) = (BufReader::new(log), History::default(), 0);
    for number in 1.. {
        let mut line = Vec::new();
        reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        match serde_json::from_slice::<Record>(&line) {
            Ok(record) if line.ends_with(b"\n") && record.step() <= step => history.0.push(record),
            Err(cause) if line.ends_with(b"\n") && history.0.last().map_or(0, Record::step) < step => {
                return Err(io::Error::other(format!("line {number} is damaged ({cause}): mend or remove it")));
            }
            _ => break,
        }
        kept_bytes += line.len() as u64;
    }
    log.set_len(kept_bytes).map(|()| history)
}
