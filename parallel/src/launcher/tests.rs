use super::*;

const TORCH: &str = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_ADDR=first MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none";
const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=2 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=4 \
                    SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_STEP_NODELIST=r[1-2]-gpu[07,09-12],other SLURM_TASK_PID=0";

/// Of two values for a name, the first counts.
fn launch_with(variables: &str, has_terminal: bool) -> Result<Option<Launch>> {
    let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
    let variable = |name: &str| pairs().find(|(key, _)| *key == name).map(|(_, value)| value.into());
    Environment { variable, has_terminal }.launch()
}

fn launch(variables: &str) -> Launch {
    launch_with(variables, false).unwrap().unwrap()
}

#[test]
fn the_innermost_launcher_places_the_rank() {
    let open_mpi = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2";
    for (variables, expected) in [
        (format!("{TORCH} {STEP} {open_mpi}"), (3, 4, 1, Some("first"))),
        (format!("{TORCH} LOCAL_WORLD_SIZE=4"), (3, 4, 1, None)),
        (format!("{open_mpi} {STEP}"), (1, 2, 1, None)),
        (format!("PMI_RANK=5 PMI_SIZE=6 MPI_LOCALRANKID=2 MASTER_ADDR=a {STEP}"), (5, 6, 2, Some("a"))),
        (format!("PMI_RANK=2 PMI_SIZE=4 {STEP}"), (2, 4, 0, Some("r1-gpu07"))),
        (format!("SLURM_STEP_TASKS_PER_NODE=4 {STEP}"), (2, 4, 0, None)),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost".into(), (1, 2, 1, None)),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=LocalHost.localdomain".into(), (1, 2, 1, None)),
    ] {
        let Launch { rank, size, local_rank, host, .. } = launch(&variables);
        assert_eq!((rank, size, local_rank.unwrap(), host.as_deref()), expected, "{variables}");
    }
}

#[test]
fn a_batch_script_and_an_interactive_shell_are_alone() {
    let interactive = format!("SLURM_STEP_ID=4294967290 {STEP}");
    let apart = format!("WORLD_SIZE=1 PMI_RANK=2 PMI_SIZE=4 {STEP}");
    for variables in ["", "MASTER_ADDR=a", "RANK=0 WORLD_SIZE=1", "SLURM_PROCID=0 SLURM_NTASKS=4", &interactive, &apart]
    {
        assert_eq!(launch_with(variables, false).unwrap(), None, "{variables}");
    }
    assert_eq!(launch_with(STEP, true).unwrap(), None);
    assert!(launch_with(&format!("SLURM_TASK_PID={} {STEP}", process::id()), true).unwrap().is_some());
}

#[test]
fn jobs_keep_off_each_others_ports_and_the_agents() {
    let with_agent = format!("{TORCH} TORCHELASTIC_USE_AGENT_STORE=True");
    assert_eq!([launch(TORCH).port, launch(&with_agent).port], [29500, 22500]);
    assert_eq!(launch(&format!("{with_agent} EBBTIDE_PORT=4000")).port, 4000);
    let [first, same, next] = ["", "SLURM_PROCID=1", "SLURM_STEP_ID=1"].map(|own| launch(&format!("{own} {STEP}")));
    assert!((first.job, first.port) == (same.job, same.port) && first.job != next.job);
}

#[test]
fn faulty_variables_are_named() {
    for (variables, fault) in [
        ("RANK=1", "RANK is set and WORLD_SIZE is not"),
        ("OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_SIZE is set and OMPI_COMM_WORLD_RANK is not"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 is not below WORLD_SIZE=2"),
        ("RANK=-1 WORLD_SIZE=2", "RANK=-1 is no valid number"),
        ("RANK=0 WORLD_SIZE=99999999", "WORLD_SIZE=99999999 is more than"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=2", "LOCAL_RANK=2 is not below"),
        ("PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=2", "set MASTER_ADDR"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT=70000"),
        ("RANK=0 WORLD_SIZE=1 PMI_RANK=1 PMI_SIZE=2", "contradict PMI_RANK=1 and PMI_SIZE=2"),
    ] {
        let message = launch_with(variables, false).unwrap_err().to_string();
        assert!(message.contains(fault), "{message}");
    }
}
