//! Every rank connects to rank 0 twice: for messages, and for the CPU's tensors. Then rank 0 stops listening.

#[cfg(test)]
mod tests;

use std::{
    io, mem,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::{Duration, Instant},
};

use ebbtide_device::{Error, Result};

use crate::{
    launcher::Launch,
    message::{Kind, MAX_TEXT_BYTES, Message},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const POLL: Duration = Duration::from_millis(10);
/// A connection that has not said hello by then is closed. A rank that was so slow tries again.
const HELLO_TIMEOUT: Duration = Duration::from_secs(2);
const HELLO_NUMBERS: usize = 5;
const MAX_VERSION_BYTES: usize = 32;
/// With a message's header of three numbers.
const MAX_HELLO_BYTES: usize = 4 * (3 + HELLO_NUMBERS) + MAX_VERSION_BYTES;
/// `EMFILE`, which has no `ErrorKind`.
const TOO_MANY_OPEN_FILES: i32 = 24;

/// To each other rank from rank 0, and to rank 0 from the others.
pub(crate) struct Connections {
    pub control: Vec<TcpStream>,
    pub data: Vec<TcpStream>,
}

pub(crate) fn rendezvous(launch: &Launch, timeout: Duration) -> Result<Connections> {
    let connections = if launch.rank == 0 { accept_ranks(launch, timeout) } else { connect_to_rank_0(launch, timeout) };
    connections.map_err(|cause| Error::JobEnded(format!("the {} ranks did not meet: {cause}", launch.size)))
}

/// Ends a message about ranks that miss each other, or take each other for strangers.
fn naming_advice(launch: &Launch) -> &'static str {
    if launch.is_unnamed { ". This job has no id, so its ranks need equal arguments, or one EBBTIDE_JOB" } else { "" }
}

/// In the same order on every host.
fn addresses(Launch { host, port, .. }: &Launch) -> io::Result<Vec<SocketAddr>> {
    let Some(host) = host else { return Ok(vec![(Ipv4Addr::LOCALHOST, *port).into()]) };
    let unknown = |cause| io::Error::other(format!("rank 0's host `{host}` (MASTER_ADDR) is unknown: {cause}"));
    let mut addresses = Vec::from_iter((host.as_str(), *port).to_socket_addrs().map_err(unknown)?);
    addresses.sort_by_key(|address| (address.ip().is_loopback(), *address));
    if addresses.is_empty() { Err(unknown(io::ErrorKind::NotFound.into())) } else { Ok(addresses) }
}

/// On the one address that the others call. It takes all only where this host does not know itself by that address:
/// behind a translation, or where its own name stands for the loopback.
fn listen(launch: &Launch) -> io::Result<TcpListener> {
    let address = addresses(launch)?[0];
    let all: IpAddr = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let name = launch.host.as_ref().filter(|host| host.parse::<IpAddr>().is_err());
    let listener = match TcpListener::bind(address) {
        Ok(own) if name.is_some() && address.ip().is_loopback() => {
            drop(own);
            TcpListener::bind((all, launch.port))
        }
        Err(cause) if cause.kind() == io::ErrorKind::AddrNotAvailable => TcpListener::bind((all, launch.port)),
        other => other,
    };
    let advice = "EBBTIDE_PORT chooses another port";
    listener.map_err(|cause| io::Error::other(format!("rank 0 cannot listen on {address}: {cause}. {advice}")))
}

fn accept_ranks(launch: &Launch, timeout: Duration) -> io::Result<Connections> {
    let (listener, deadline) = (listen(launch)?, Instant::now() + timeout);
    listener.set_nonblocking(true)?;
    let mut slots: Vec<[Option<TcpStream>; 2]> = (1..launch.size).map(|_| [None, None]).collect();
    let mut pending_connections = Vec::<PendingConnection>::new();
    let outcome = loop {
        let missing = (1..launch.size).filter(|rank| slots[rank - 1].iter().any(Option::is_none));
        let missing: Vec<_> = missing.take(16).map(|rank| format!("rank {rank}")).collect();
        if missing.is_empty() {
            break Ok(());
        }
        if Instant::now() > deadline {
            let (missing, variable, address) = (missing.join(", "), launch.size_variable, listener.local_addr()?);
            let (size, advice) = (launch.size, naming_advice(launch));
            break Err(format!("{missing} did not call {address} in {timeout:?}, though {variable}={size}{advice}"));
        }
        match listener.accept() {
            Ok((connection, _)) => pending_connections.extend(PendingConnection::new(connection)),
            // Connections that are no rank's are closed in time, which frees their files.
            Err(cause) if cause.raw_os_error() == Some(TOO_MANY_OPEN_FILES) && pending_connections.is_empty() => {
                break Err(format!("rank 0 needs two open files for each rank, so raise `ulimit -n`: {cause}"));
            }
            Err(_) => thread::sleep(POLL),
        }
        let mut hellos = mem::take(&mut pending_connections)
            .into_iter()
            .filter_map(|pending| pending.poll_hello(&mut pending_connections));
        if let Err(fault) = hellos.try_for_each(|(connection, hello)| admit(connection, hello, launch, &mut slots)) {
            break Err(fault);
        }
    };
    drop(listener);
    let news =
        outcome.as_ref().map_or_else(|fault| Message::new(Kind::Ended, fault), |()| Message::new(Kind::Welcome, ""));
    slots.iter().filter_map(|[control, _]| control.as_ref()).for_each(|control| drop(news.send(control)));
    outcome.map_err(io::Error::other)?;
    let (control, data) = slots.into_iter().filter_map(|[control, data]| control.zip(data)).unzip();
    Ok(Connections { control, data })
}

/// A connection whose hello is awaited. None is waited for, so one that stays silent holds up no other.
struct PendingConnection {
    connection: TcpStream,
    since: Instant,
}

impl PendingConnection {
    fn new(connection: TcpStream) -> io::Result<Self> {
        connection.set_nonblocking(true).map(|()| Self { connection, since: Instant::now() })
    }

    /// Gives its first message, once that is whole. Until then it goes back among the `waiting`, while it has time.
    fn poll_hello(self, waiting: &mut Vec<Self>) -> Option<(TcpStream, Message)> {
        let mut bytes = [0; MAX_HELLO_BYTES];
        let count = self.connection.peek(&mut bytes).unwrap_or(0);
        match Message::receive(&bytes[..count], HELLO_NUMBERS, MAX_VERSION_BYTES) {
            Ok(_) => {
                let hello = Message::receive(&self.connection, HELLO_NUMBERS, MAX_VERSION_BYTES).ok()?;
                self.connection.set_nonblocking(false).and_then(|()| prepare(&self.connection, HELLO_TIMEOUT)).ok()?;
                return Some((self.connection, hello));
            }
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof && self.since.elapsed() < HELLO_TIMEOUT => {
                waiting.push(self);
            }
            Err(_) => {}
        }
        None
    }
}

/// Gives a rank its slot, and turns anything else away. It is an error only if the job itself is at fault.
fn admit(
    connection: TcpStream,
    hello: Message,
    launch: &Launch,
    slots: &mut [[Option<TcpStream>; 2]],
) -> Result<(), String> {
    let Message { kind: Kind::Hello, numbers, text: version } = hello else { return Ok(()) };
    let [job_high, job_low, size, rank, channel @ (0 | 1)] = numbers[..] else { return Ok(()) };
    if u64::from(job_high) << 32 | u64::from(job_low) != launch.job {
        let (port, advice) = (launch.port, naming_advice(launch));
        let fault = format!(
            "port {port} belongs to another job, or another EBBTIDE_JOB. EBBTIDE_PORT chooses another port{advice}"
        );
        Message::new(Kind::Ended, &fault).send(&connection).ok();
        return Ok(());
    }
    let slot = (rank as usize).checked_sub(1).and_then(|index| slots.get_mut(index));
    let fault = match slot.map(|slot| &mut slot[channel as usize]) {
        _ if version != VERSION => format!("rank {rank} runs ebbtide {version}, and rank 0 runs {VERSION}"),
        _ if size as usize != launch.size => {
            format!("{} is {size} on rank {rank}, and {} on rank 0", launch.size_variable, launch.size)
        }
        Some(slot @ None) => {
            *slot = Message::new(Kind::Welcome, "").send(&connection).is_ok().then_some(connection);
            return Ok(());
        }
        _ => format!("two processes say that they are rank {rank}"),
    };
    Message::new(Kind::Ended, &fault).send(&connection).ok();
    Err(fault)
}

fn connect_to_rank_0(launch: &Launch, timeout: Duration) -> io::Result<Connections> {
    let deadline = Instant::now() + timeout;
    let (control, data) = (connect(launch, 0, deadline, timeout)?, connect(launch, 1, deadline, timeout)?);
    // Rank 0's own time runs out first, and it knows who is missing.
    prepare(&control, timeout + 2 * HELLO_TIMEOUT)?;
    let lost = |cause| io::Error::other(format!("rank 0 was lost while it waited for the others: {cause}"));
    answer(&control).map_err(lost)?.map_err(io::Error::other)?;
    Ok(Connections { control: vec![control], data: vec![data] })
}

/// Tries until rank 0 is up, and its name is known.
fn connect(launch: &Launch, channel: u32, deadline: Instant, timeout: Duration) -> io::Result<TcpStream> {
    let Launch { job, size, rank, .. } = *launch;
    let numbers = vec![(job >> 32) as u32, job as u32, size as u32, rank as u32, channel];
    let hello = Message::new(Kind::Hello, VERSION).with(numbers);
    let greet = |address: SocketAddr| {
        let connection = TcpStream::connect_timeout(&address, HELLO_TIMEOUT)?;
        prepare(&connection, deadline.saturating_duration_since(Instant::now()).max(HELLO_TIMEOUT))?;
        hello.send(&connection)?;
        answer(&connection).map(|answer| answer.map(|()| connection))
    };
    let mut pause = POLL;
    loop {
        let greet_any = |addresses: Vec<_>| {
            addresses[1..].iter().fold(greet(addresses[0]), |last, &next| last.or_else(|_| greet(next)))
        };
        match addresses(launch).and_then(greet_any) {
            Ok(answer) => return answer.map_err(io::Error::other),
            Err(cause) if Instant::now() > deadline => {
                let (host, port) = (launch.host.as_deref().unwrap_or("localhost"), launch.port);
                let fault = format!("rank 0 did not answer rank {rank} at {host}:{port} in {timeout:?}: {cause}");
                return Err(io::Error::other(fault + naming_advice(launch)));
            }
            Err(_) => thread::sleep(pause),
        }
        pause = (2 * pause).min(25 * POLL);
    }
}

/// Rank 0's welcome, or its reason to refuse.
fn answer(connection: &TcpStream) -> io::Result<Result<(), String>> {
    match Message::receive(connection, 0, MAX_TEXT_BYTES)? {
        Message { kind: Kind::Welcome, .. } => Ok(Ok(())),
        Message { kind: Kind::Ended, text, .. } => Ok(Err(text)),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

pub(crate) fn prepare(connection: &TcpStream, timeout: impl Into<Option<Duration>>) -> io::Result<()> {
    let timeout = timeout.into();
    connection.set_nodelay(true).and(connection.set_read_timeout(timeout)).and(connection.set_write_timeout(timeout))
}
