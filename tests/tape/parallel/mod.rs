//! Data-parallel training. Each case starts this program again for each rank, on the loopback and on one card.

mod faults;
mod gradients;
mod state;

use std::{
    env, fs,
    net::TcpListener,
    process::{self, Child, Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use ebbtide::{
    Bytes, Device, DeviceKind, Result,
    parallel::{World, WorldOptions},
};
use ebbtide_testing::Case;
use parking_lot::{Mutex, MutexGuard};
use tempfile::NamedTempFile;

const BODY: &str = "EBBTIDE_TEST_RANK_BODY";
const ON_A_CARD: &str = "EBBTIDE_TEST_RANK_ON_A_CARD";
const TIMEOUT: &str = "EBBTIDE_TEST_RANK_TIMEOUT";
const OTHER_BUCKET: &str = "EBBTIDE_TEST_RANK_BUCKET";
const BUCKET: Bytes = Bytes(1024);
const LONGEST_CASE: Duration = Duration::from_secs(90);

/// What each rank of a case runs, by name.
type Body = (&'static str, fn(World) -> Result<()>);

pub fn cases() -> Vec<Case> {
    [gradients::cases(), state::cases(), faults::cases()].concat()
}

/// In a process that a case has started, runs the rank and exits.
pub fn run_if_a_rank() {
    let Ok(name) = env::var(BODY) else { return };
    let (_, body) =
        [gradients::BODIES, state::BODIES, faults::BODIES].into_iter().flatten().find(|(own, _)| *own == name).unwrap();
    let kind = if env::var_os(ON_A_CARD).is_some() { DeviceKind::Cuda } else { DeviceKind::Cpu };
    let timeout = Duration::from_secs(env::var(TIMEOUT).map_or(60, |seconds| seconds.parse().unwrap()));
    let bucket = env::var(OTHER_BUCKET).map_or(BUCKET, |size| size.parse().unwrap());
    let world = World::join_with(WorldOptions::default().device(kind).bucket(bucket).timeout(timeout));
    let outcome = world.inspect(|world| world.device().set_tf32(false)).and_then(body);
    process::exit(outcome.inspect_err(|error| eprintln!("error: {error}")).is_err().into());
}

/// It is killed when it is dropped.
struct Rank {
    process: Child,
    output: NamedTempFile,
    card: Option<MutexGuard<'static, ()>>,
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Rank {
    fn start(body: &str, [rank, size]: [usize; 2], port: u16, device: &Device, variables: &[(&str, &str)]) -> Self {
        let (mut command, output) = (Command::new(env::current_exe().unwrap()), NamedTempFile::new().unwrap());
        for (name, value) in [("RANK", rank), ("WORLD_SIZE", size), ("LOCAL_RANK", 0), ("MASTER_PORT", port.into())] {
            command.env(name, value.to_string());
        }
        command.env(BODY, body).env("MASTER_ADDR", "127.0.0.1").envs(variables.iter().copied());
        if device.kind() == DeviceKind::Cuda {
            // NCCL refuses two ranks on one card, unless it takes them to be on two hosts.
            command.env(ON_A_CARD, "1").env("NCCL_HOSTID", format!("rank{rank}"));
            command.envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]);
        }
        let file = || output.as_file().try_clone().unwrap();
        Self { process: command.stdout(file()).stderr(file()).spawn().unwrap(), output, card: None }
    }

    fn start_all(body: &str, size: usize, device: &Device, variables: &[(&str, &str)]) -> Vec<Self> {
        // Processes take turns on a card, and one that waits in a collective uses its turn up. So jobs take turns too.
        static CARD: Mutex<()> = Mutex::new(());
        let (card, port) = ((device.kind() == DeviceKind::Cuda).then(|| CARD.lock()), free_port());
        let mut ranks = Vec::from_iter((0..size).map(|rank| Self::start(body, [rank, size], port, device, variables)));
        ranks[0].card = card;
        ranks
    }

    fn said(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path()).unwrap()).into()
    }

    #[track_caller]
    fn wait_until<T>(&mut self, found: impl Fn(&mut Self) -> Option<T>) -> T {
        let started = Instant::now();
        loop {
            if let Some(found) = found(self) {
                return found;
            }
            assert!(started.elapsed() < LONGEST_CASE, "a rank hangs after saying:\n{}", self.said());
            thread::sleep(Duration::from_millis(5));
        }
    }

    #[track_caller]
    fn end(&mut self) -> ExitStatus {
        self.wait_until(|rank| rank.process.try_wait().unwrap())
    }

    #[track_caller]
    fn assert_fails_with(&mut self, cause: &str) {
        let (status, said) = (self.end(), self.said());
        assert!(status.code() == Some(1) && said.contains(cause), "{status}, and `{said}` does not say `{cause}`");
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

/// Gives what each rank has printed.
#[track_caller]
fn succeed(mut ranks: Vec<Rank>) -> Vec<String> {
    let statuses: Vec<_> = ranks.iter_mut().map(Rank::end).collect();
    let said: Vec<_> = ranks.iter().map(Rank::said).collect();
    assert!(statuses.iter().all(ExitStatus::success), "{statuses:?}\n{}", said.join("\n-- the next rank:\n"));
    said
}
