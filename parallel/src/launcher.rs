//! What a launcher's variables say: which rank this is, and where rank 0 listens.

#[cfg(test)]
mod tests;

use std::{env, fs::File, process, str::FromStr};

use ebbtide_device::{Error, Result};

use crate::fingerprint::fingerprint;

const MAX_RANKS: usize = 4096;
/// Ports of our own choosing lie below those that the system hands out, and below torchrun's 29400 and 29500.
const FIRST_PORT: u64 = 20_000;
const PORTS: u64 = 9000;
/// Slurm numbers its batch, external and interactive steps from here up. They start no ranks.
const FIRST_SPECIAL_STEP: u64 = 0xffff_fff0;

#[derive(Debug, PartialEq)]
pub(crate) struct Launch {
    pub rank: usize,
    pub size: usize,
    /// Its number among the ranks on its host, if that is known.
    pub local_rank: Option<usize>,
    /// The ranks on its host, or as many as there are known to be.
    pub local_size: usize,
    /// Rank 0's, or `None` if all ranks are on this one.
    pub host: Option<String>,
    pub port: u16,
    /// Tells jobs apart. It is no secret.
    pub job: u64,
    /// Whether no variable names the job, so that `job` stands for the process's arguments.
    pub is_unnamed: bool,
    /// The variable that gave the size.
    pub size_variable: &'static str,
}

/// The names of one launcher's variables.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    local_size: &'static str,
    job: &'static [&'static str],
}

const TORCHRUN: Launcher = Launcher {
    rank: "RANK",
    size: "WORLD_SIZE",
    local_rank: "LOCAL_RANK",
    local_size: "LOCAL_WORLD_SIZE",
    job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
};
const OPEN_MPI: Launcher = Launcher {
    rank: "OMPI_COMM_WORLD_RANK",
    size: "OMPI_COMM_WORLD_SIZE",
    local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
    job: &["PMIX_NAMESPACE"],
};
const MPICH: Launcher = Launcher {
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    local_rank: "MPI_LOCALRANKID",
    local_size: "MPI_LOCALNRANKS",
    job: &[],
};
/// `SLURM_NTASKS` is also set in a batch script, where only one process runs.
const SLURM: Launcher = Launcher {
    rank: "SLURM_PROCID",
    size: "SLURM_STEP_NUM_TASKS",
    local_rank: "SLURM_LOCALID",
    local_size: "SLURM_STEP_TASKS_PER_NODE",
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
};

struct Environment<F> {
    variable: F,
    has_terminal: bool,
}

impl Launch {
    /// `None` for a process that is alone.
    pub fn of_this_process() -> Result<Option<Self>> {
        let variable = |name: &str| env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        let has_terminal = variable("SLURM_PTY_PORT").is_some() && File::open("/dev/tty").is_ok();
        Environment { variable, has_terminal }.launch()
    }
}

impl<F: Fn(&str) -> Option<String>> Environment<F> {
    fn launch(&self) -> Result<Option<Launch>> {
        let Some(launcher) = self.launcher()? else { return Ok(None) };
        let [rank, size] = self.place(launcher)?;
        if size == 1 {
            return Ok(None);
        }
        let mut local_rank = self.number(launcher.local_rank)?;
        if let Some(local) = local_rank.filter(|&local| local >= size) {
            return Err(Error::invalid(format!(
                "{}={local} is not below {}={size}",
                launcher.local_rank, launcher.size
            )));
        }
        let host = self.host(launcher, size)?;
        local_rank = local_rank.or(host.is_none().then_some(rank));
        // Slurm's reads like `4(x2)`.
        let given = self.text(launcher.local_size).and_then(|text| text.split(['(', ',']).next()?.parse().ok());
        let local_size = if host.is_none() { size } else { given.unwrap_or(local_rank.unwrap_or(0) + 1) };
        let name = self.job_name(launcher);
        // MPICH does not name its jobs. Two that run at once differ in their arguments, if only in where they write.
        let job = name.unwrap_or_else(|| fingerprint(Vec::from_iter(env::args_os().skip(1))));
        let (port, is_unnamed) = (self.port(job)?, name.is_none());
        Ok(Some(Launch {
            rank,
            size,
            local_rank,
            local_size,
            host,
            port,
            job,
            is_unnamed,
            size_variable: launcher.size,
        }))
    }

    /// The innermost: srun may start mpirun, and either may start torchrun.
    fn launcher(&self) -> Result<Option<&'static Launcher>> {
        let is_set = |launcher: &&Launcher| self.text(launcher.rank).or(self.text(launcher.size)).is_some();
        // srun sets PMI's rank and size too, and knows more than they tell.
        let is_srun = self.text(SLURM.size).is_some() && self.text(MPICH.local_rank).is_none();
        let mpi = Some(&OPEN_MPI).filter(is_set).or(Some(&MPICH).filter(|mpich| is_set(mpich) && !is_srun));
        if !is_set(&&TORCHRUN) {
            return Ok(if mpi.is_some() { mpi } else { self.is_slurm_task()?.then_some(&SLURM) });
        }
        if let Some(mpi) = mpi.filter(|_| self.text("TORCHELASTIC_RUN_ID").is_none()) {
            let ([rank, size], [mpi_rank, mpi_size]) = (self.place(&TORCHRUN)?, self.place(mpi)?);
            if [rank, size] != [mpi_rank, mpi_size] {
                return Err(Error::invalid(format!(
                    "RANK={rank} and WORLD_SIZE={size} contradict {}={mpi_rank} and {}={mpi_size}: unset one pair",
                    mpi.rank, mpi.size
                )));
            }
        }
        Ok(Some(&TORCHRUN))
    }

    fn is_slurm_task(&self) -> Result<bool> {
        if self.text(SLURM.size).is_none() {
            return Ok(false);
        }
        // Under `srun --pty bash` the task is the shell, and no other task runs what is typed there.
        let was_typed = self.has_terminal && self.number("SLURM_TASK_PID")? != Some(process::id());
        Ok(!was_typed && self.number::<u64>("SLURM_STEP_ID")?.is_none_or(|step| step < FIRST_SPECIAL_STEP))
    }

    fn place(&self, &Launcher { rank: rank_name, size: size_name, .. }: &Launcher) -> Result<[usize; 2]> {
        let fault = match (self.number(rank_name)?, self.number(size_name)?) {
            (Some(rank), Some(size)) if rank < size && size <= MAX_RANKS => return Ok([rank, size]),
            (None, Some(1)) => return Ok([0, 1]),
            (Some(_), Some(size)) if size > MAX_RANKS => format!("{size_name}={size} is more than {MAX_RANKS} ranks"),
            (Some(rank), Some(size)) => format!("{rank_name}={rank} is not below {size_name}={size}"),
            (Some(_), None) => format!("{rank_name} is set and {size_name} is not: set both, or neither"),
            (None, _) => format!("{size_name} is set and {rank_name} is not: set both, or neither"),
        };
        Err(Error::invalid(fault))
    }

    fn host(&self, launcher: &Launcher, size: usize) -> Result<Option<String>> {
        // Slurm's reads like `4(x2)` on several hosts.
        if self.text(launcher.local_size) == Some(size.to_string()) {
            return Ok(None);
        }
        let of_slurm = || self.text("SLURM_STEP_NODELIST").filter(|_| launcher.size == SLURM.size);
        let host = self.text("MASTER_ADDR").or_else(|| of_slurm().map(|list| first_host(&list))).ok_or_else(|| {
            Error::invalid(format!(
                "{}={size} and {} does not put them all on this host, so set MASTER_ADDR to rank 0's",
                launcher.size, launcher.local_size
            ))
        })?;
        // Any other name for the loopback is taken for this host's own, and makes rank 0 listen on all addresses.
        let is_localhost = host.split('.').next().is_some_and(|first| first.eq_ignore_ascii_case("localhost"));
        Ok(Some(host).filter(|host| !is_localhost && !matches!(host.as_str(), "127.0.0.1" | "::1" | "ip6-localhost")))
    }

    fn job_name(&self, launcher: &Launcher) -> Option<u64> {
        let variables = launcher.job.iter().chain(&["EBBTIDE_JOB", "EBBTIDE_PORT"]);
        let names: Vec<_> = variables.filter_map(|name| self.text(name)).collect();
        (!names.is_empty()).then(|| fingerprint(names))
    }

    fn port(&self, job: u64) -> Result<u16> {
        let own = |number: u64| (FIRST_PORT + number % PORTS) as u16;
        let given = |name| match self.number::<u16>(name)? {
            Some(0) => Err(Error::invalid(format!("{name}=0 is no port that the ranks can meet at"))),
            port => Ok(port),
        };
        if let Some(port) = given("EBBTIDE_PORT")? {
            return Ok(port);
        }
        Ok(match given("MASTER_PORT")? {
            // torchrun's agent listens there itself, and the next port up is often the next job's.
            Some(port) if self.text("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|it| it == "True") => own(port.into()),
            Some(port) => port,
            None => own(job),
        })
    }

    fn text(&self, name: &str) -> Option<String> {
        (self.variable)(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse =
            |text: String| text.parse().map_err(|_| Error::invalid(format!("{name}={text} is no valid number")));
        self.text(name).map(parse).transpose()
    }
}

/// Of a list such as `rack[1-2]-gpu[07,09-12],login`.
fn first_host(list: &str) -> String {
    let (mut host, mut in_brackets, mut is_past_first) = (String::new(), false, false);
    for letter in list.chars() {
        match letter {
            '[' | ']' => (in_brackets, is_past_first) = (letter == '[', false),
            ',' | '-' if in_brackets => is_past_first = true,
            ',' => break,
            _ if is_past_first => {}
            _ => host.push(letter),
        }
    }
    host
}
