//! What ranks tell each other over TCP: a kind, some numbers and a text, with their lengths first.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
};

/// A vote has a number for each of a model's weights.
pub(crate) const MAX_NUMBERS: usize = 1 << 20;
pub(crate) const MAX_TEXT_BYTES: usize = 1 << 14;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// The first on a connection.
    Hello,
    /// A hello was accepted, or all ranks have come.
    Welcome,
    Heartbeat,
    /// A rank's numbers, with the call that it is in. From rank 0, the greatest of each.
    Vote,
    /// In place of a vote: a rank, and its error.
    Failed,
    /// Why the job cannot go on.
    Ended,
}

const KINDS: [Kind; 6] = [Kind::Hello, Kind::Welcome, Kind::Heartbeat, Kind::Vote, Kind::Failed, Kind::Ended];
/// Added to the kind, so that another protocol's bytes are no message.
const MAGIC: u32 = 0xebb7_1d00;

pub(crate) struct Message {
    pub kind: Kind,
    pub numbers: Vec<u32>,
    pub text: String,
}

impl Message {
    pub fn new(kind: Kind, text: &str) -> Self {
        Self { kind, numbers: Vec::new(), text: text[..text.floor_char_boundary(MAX_TEXT_BYTES)].into() }
    }

    pub fn with(self, numbers: Vec<u32>) -> Self {
        Self { numbers, ..self }
    }

    pub fn send(&self, mut connection: &TcpStream) -> io::Result<()> {
        let header = [MAGIC + self.kind as u32, self.numbers.len() as u32, self.text.len() as u32];
        let numbers = header.iter().chain(&self.numbers).flat_map(|number| number.to_le_bytes());
        connection.write_all(&Vec::from_iter(numbers.chain(self.text.bytes())))
    }

    /// Refuses more numbers or text than these before it allocates for them.
    pub fn receive(mut connection: impl Read, max_numbers: usize, max_text_bytes: usize) -> io::Result<Self> {
        let mut read = |count: usize| {
            let mut bytes = vec![0; count];
            connection.read_exact(&mut bytes).map(|()| bytes)
        };
        let words = |bytes: Vec<u8>| Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes));
        let header = words(read(12)?);
        let (numbers, text) = (header[1] as usize, header[2] as usize);
        let kind = KINDS.get(header[0].wrapping_sub(MAGIC) as usize);
        let Some(&kind) = kind.filter(|_| numbers <= max_numbers && text <= max_text_bytes) else {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it sent what is no message of ebbtide's"));
        };
        Ok(Self { kind, numbers: words(read(4 * numbers)?), text: String::from_utf8_lossy(&read(text)?).into() })
    }
}
