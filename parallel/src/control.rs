//! Keeping the ranks in step, and noticing a lost one. Rank 0 hears from all the others, and they from it alone.
//!
//! Threads of its own send heartbeats and read every connection. So a rank that is busy is not silent, and one that is
//! waiting, even for the card, learns that the job has ended.

use std::{
    io::{self, ErrorKind},
    net::{Shutdown, TcpStream},
    sync::Arc,
    thread,
    time::Duration,
};

use ebbtide_device::{Error, Result};
use parking_lot::{Condvar, Mutex};

use crate::{
    message::{Kind, MAX_NUMBERS, MAX_TEXT_BYTES, Message},
    rendezvous::{Connections, prepare},
};

/// How long news of a lost rank may lag behind a failure that it caused, and how long last words get to arrive.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Control {
    pub rank: usize,
    connections: Connections,
    timeout: Duration,
    /// Held while writing to all, so that no rank hears of the end before an answer that another has acted on.
    writing: Mutex<()>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// By connection.
    votes: Vec<Option<Message>>,
    open_connections: usize,
    ended: Option<String>,
}

impl Control {
    pub fn start(rank: usize, connections: Connections, timeout: Duration) -> io::Result<Arc<Self>> {
        connections.control.iter().try_for_each(|connection| prepare(connection, timeout))?;
        // `end` shuts these down, which ends any wait on them.
        connections.data.iter().try_for_each(|connection| prepare(connection, None))?;
        let open_connections = connections.control.len();
        let state =
            Mutex::new(State { votes: (0..open_connections).map(|_| None).collect(), open_connections, ended: None });
        let control =
            Arc::new(Self { rank, connections, timeout, writing: Mutex::default(), state, changed: Condvar::new() });
        let spawn = |connection: Option<usize>| {
            let control = control.clone();
            let work =
                move || connection.map_or_else(|| control.send_heartbeats(), |connection| control.listen(connection));
            thread::Builder::new().name("ebbtide-ranks".into()).spawn(work).map(drop)
        };
        let started = (0..open_connections).map(Some).chain([None]).try_for_each(spawn);
        started.inspect_err(|cause| drop(control.end(format!("rank {rank} cannot start a thread: {cause}"))))?;
        Ok(control)
    }

    /// Waits for every rank, and gives the greatest of each of their numbers. If any brings an error, all get one,
    /// whatever call they are in. Otherwise they must be in the same `call`.
    pub fn vote(&self, call: &str, own: Result<Vec<u32>>) -> Result<Vec<u32>> {
        let own_vote = match &own {
            Ok(numbers) => Message::new(Kind::Vote, call).with(numbers.clone()),
            Err(error) => Message::new(Kind::Failed, &error.to_string()).with(vec![self.rank as u32]),
        };
        let merged = if self.rank == 0 {
            self.collect()
                .and_then(|others| self.merge_votes(own_vote, others))
                .inspect(|merged| self.send_to_all(merged))
        } else {
            self.send_to_all(&own_vote);
            self.collect().map(|mut merged| merged.remove(0))
        };
        match own.and(merged)? {
            Message { kind: Kind::Vote, numbers, .. } => Ok(numbers),
            Message { numbers, text, .. } => {
                Err(Error::rank_failed(numbers.first().map_or(0, |&at| at as usize), text))
            }
        }
    }

    pub fn check(&self) -> Result<()> {
        self.state.lock().ended.clone().map_or(Ok(()), |cause| Err(Error::JobEnded(cause)))
    }

    /// Ends the job on every rank. It gives the first cause, which may be an earlier one.
    pub fn end(&self, cause: String) -> Error {
        let mut state = self.state.lock();
        if let Some(first) = &state.ended {
            return Error::JobEnded(first.clone());
        }
        state.ended = Some(cause.clone());
        drop(state);
        self.changed.notify_all();
        self.send_to_all(&Message::new(Kind::Ended, &cause));
        self.connections.control.iter().for_each(|connection| drop(connection.shutdown(Shutdown::Write)));
        self.connections.data.iter().for_each(|connection| drop(connection.shutdown(Shutdown::Both)));
        Error::JobEnded(cause)
    }

    /// Ends the job for a collective that failed, which most often follows from a loss that is about to be heard of.
    pub fn end_after(&self, error: &Error) -> Error {
        self.changed.wait_while_for(&mut self.state.lock(), |state| state.ended.is_none(), GRACE);
        self.end(format!("rank {} failed in a collective: {error}", self.rank))
    }

    pub fn leave(&self) {
        self.end(format!("rank {} {}", self.rank, if thread::panicking() { "panicked" } else { "has left the job" }));
    }

    /// After `end`. Closing a socket with unread heartbeats in it could throw away what was last sent.
    pub fn close(&self) {
        self.changed.wait_while_for(&mut self.state.lock(), |state| state.open_connections > 0, GRACE);
        self.connections.control.iter().for_each(|connection| drop(connection.shutdown(Shutdown::Both)));
    }

    /// A message from each connection. An answer that came before the end still counts.
    fn collect(&self) -> Result<Vec<Message>> {
        let mut state = self.state.lock();
        let is_complete = |state: &State| state.votes.iter().all(Option::is_some);
        self.changed.wait_while(&mut state, |state| !is_complete(state) && state.ended.is_none());
        match &state.ended {
            Some(cause) if self.rank == 0 || !is_complete(&state) => Err(Error::JobEnded(cause.clone())),
            _ => Ok(state.votes.iter_mut().filter_map(Option::take).collect()),
        }
    }

    fn merge_votes(&self, mut merged: Message, mut others: Vec<Message>) -> Result<Message> {
        if merged.kind == Kind::Failed {
            return Ok(merged);
        }
        if let Some(failed) = others.iter().position(|other| other.kind == Kind::Failed) {
            return Ok(others.swap_remove(failed));
        }
        for (rank, other) in (1..).zip(others) {
            if other.text != merged.text || other.numbers.len() != merged.numbers.len() {
                let (own, theirs) = (&merged.text, &other.text);
                return Err(
                    self.end(format!("the ranks are out of step: rank 0 is at {own}, and rank {rank} at {theirs}"))
                );
            }
            merged.numbers.iter_mut().zip(other.numbers).for_each(|(most, number)| *most = number.max(*most));
        }
        Ok(merged)
    }

    /// A connection that cannot be written to cannot be read either, and its reader says why.
    fn send_to_all(&self, message: &Message) {
        let _writing = self.writing.lock();
        for connection in self.connections.control.iter().filter(|connection| message.send(connection).is_err()) {
            connection.shutdown(Shutdown::Write).ok();
        }
    }

    fn send_heartbeats(&self) {
        let pause = (self.timeout / 8).min(Duration::from_secs(1));
        while self.changed.wait_while_for(&mut self.state.lock(), |state| state.ended.is_none(), pause).timed_out() {
            self.send_to_all(&Message::new(Kind::Heartbeat, ""));
        }
    }

    fn listen(&self, connection: usize) {
        let peer = if self.rank == 0 { connection + 1 } else { 0 };
        let cause = loop {
            match Message::receive(&self.connections.control[connection], MAX_NUMBERS, MAX_TEXT_BYTES) {
                Ok(Message { kind: Kind::Heartbeat, .. }) => {}
                Ok(vote @ Message { kind: Kind::Vote | Kind::Failed, .. }) => {
                    self.state.lock().votes[connection] = Some(vote);
                    self.changed.notify_all();
                }
                Ok(Message { kind: Kind::Ended, text, .. }) => break text,
                Ok(_) => break format!("rank {peer} was lost: it sent a message out of turn"),
                Err(cause) => break format!("rank {peer} was lost: {}", self.explain(&cause)),
            }
        };
        self.end(cause);
        self.state.lock().open_connections -= 1;
        self.changed.notify_all();
    }

    fn explain(&self, cause: &io::Error) -> String {
        match cause.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => format!("it has been silent for {:?}", self.timeout),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => "its process has ended".into(),
            _ => cause.to_string(),
        }
    }

    /// For the CPU's collectives.
    pub fn data_connections(&self) -> &[TcpStream] {
        &self.connections.data
    }
}
