//! A machine with a card that is not there: stand-ins for NVIDIA's libraries, which a child process loads.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsStr,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
    thread,
};

use tempfile::{NamedTempFile, TempDir};

/// Tells the child which call of [`FakeCuda::run`] it was started for.
const CASE: &str = "FAKE_CASE";
const ENDED: &str = "the case on the fake card has ended";

/// A home folder, with a driver and libraries of CUDA 12.0 in its `lib`.
pub struct FakeCuda {
    home: TempDir,
    settings: Vec<(&'static str, String)>,
}

impl Default for FakeCuda {
    fn default() -> Self {
        let machine = Self { home: TempDir::new().unwrap(), settings: Vec::new() };
        let libraries = ["libcuda.so.1", "libnvrtc.so.12", "libcublasLt.so.12", "libcudnn.so.9", "libcudnn_graph.so.9"];
        machine.install(12, "lib", &libraries);
        // Links load as one library, so NVML sees the driver's counts.
        for link in ["lib/libcuda.so", "lib/libnvidia-ml.so.1"] {
            symlink(libraries[0], machine.path(link)).unwrap();
        }
        machine
    }
}

impl FakeCuda {
    /// | setting | default |
    /// |---|---|
    /// | `NAME`, `ARCH`, `MIB`: the card | `Fake card`, 86, 8192 |
    /// | `DRIVER`, `CUDNN`: their versions | 12000, 91002 |
    /// | `INIT_ERROR`: what `cuInit` gives | 0 |
    /// | `OTHERS_MIB`: what another process holds | 0 |
    /// | `NVML_COUNTS`: whether NVML knows this process's memory | 1 |
    /// | `RESIDENT_MIB`, `NEEDS_IDLE`: mapping is "not ready" past this much, or while kernels run | never |
    /// | `LOCKS_PAGES`: whether the host's memory can be page-locked | 1 |
    pub fn with(mut self, setting: &'static str, value: impl ToString) -> Self {
        self.settings.push((setting, value.to_string()));
        self
    }

    /// Puts libraries for this major version of CUDA in a folder under the home.
    pub fn install(&self, cuda: u32, folder: &str, files: &[&str]) {
        let (folder, library) = (self.path(folder), build(cuda));
        fs::create_dir_all(&folder).unwrap();
        for file in files {
            fs::write(folder.join(file), &library).unwrap();
        }
    }

    /// A path under the home.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.home.path().join(relative)
    }

    /// A program that will run on this machine, and see nothing else of the environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("HOME", self.home.path()).env("LD_LIBRARY_PATH", self.path("lib"));
        command.envs(self.settings.iter().map(|(setting, value)| (format!("FAKE_{setting}"), value)));
        command.env("FAKE_LOG", self.path("log"));
        command
    }

    /// Runs `body` on this machine, by running the calling test again. The test's calls must differ in their settings.
    pub fn run(&self, body: impl FnOnce()) {
        let case = format!("{:?}", self.settings);
        match env::var(CASE) {
            Ok(wanted) if wanted == case => {
                body();
                println!("{ENDED}");
            }
            Ok(_) => {}
            Err(_) => {
                let mut test = self.command(env::current_exe().unwrap());
                test.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(CASE, &case);
                // The child comes by `install` too, which needs the compiler.
                let output = test.env("PATH", env::var_os("PATH").unwrap()).output().unwrap();
                let text = [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned()).concat();
                assert!(output.status.success() && text.contains(ENDED), "with {case}:\n{text}");
            }
        }
    }

    /// Within [`run`](Self::run): how often the card has run a kernel of this name or `cuDNN` or `a graph`, has
    /// `captured` one, or was `not ready`.
    pub fn count(event: &str) -> usize {
        let log = fs::read_to_string(env::var_os("FAKE_LOG").unwrap()).unwrap_or_default();
        log.lines().filter(|line| *line == event).count()
    }
}

fn build(cuda: u32) -> Vec<u8> {
    static BUILT: Mutex<BTreeMap<u32, Vec<u8>>> = Mutex::new(BTreeMap::new());
    let compile = || {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/fake_cuda/libraries.c");
        let (output, mut compiler) = (NamedTempFile::new().unwrap(), Command::new("cc"));
        compiler.args(["-shared", "-fPIC", &format!("-DCUDA={cuda}"), "-o"]).args([output.path(), &source]);
        assert!(compiler.status().unwrap().success());
        fs::read(output.path()).unwrap()
    };
    BUILT.lock().unwrap().entry(cuda).or_insert_with(compile).clone()
}
