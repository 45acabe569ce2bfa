//! Where pip, conda and NVIDIA's installer put the libraries. It only lists folders: starting Python would be slow.

use std::{
    collections::HashSet,
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

/// The folders under a site's `nvidia`: CUDA 13 shares one, and CUDA 12 has one a package.
const PIP_FOLDERS: [&str; 5] = ["cu13", "cuda_nvrtc", "cublas", "cudnn", "nccl"];
/// Where the pip command that we suggest installs, under the home folder.
const OWN_PREFIX: &str = ".local/share/ebbtide";
const DEFAULT_TOOLKIT: &str = "/usr/local/cuda";

/// The folders to search beside `LD_LIBRARY_PATH` and the system's own, the most specific first.
pub(super) fn all() -> &'static [PathBuf] {
    static FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| list(|name| env::var_os(name)));
    &FOLDERS
}

/// The folders that come before the system's. Ours is one, since it is filled where the system's copy does not suit.
pub(super) fn before_the_system() -> Vec<PathBuf> {
    let named = Vec::from_iter(env::var_os("LD_LIBRARY_PATH").iter().flat_map(env::split_paths));
    let own = env::var_os("HOME").map(|home| under_prefix(&Path::new(&home).join(OWN_PREFIX)));
    named.into_iter().chain(own.unwrap_or_default()).filter(|folder| folder.is_absolute()).collect()
}

fn list(variable: impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    // A relative path would load code from wherever the program happens to run.
    let paths = |name| -> Vec<PathBuf> {
        variable(name).iter().flat_map(env::split_paths).filter(|path| path.is_absolute()).collect()
    };
    let user_base = paths("PYTHONUSERBASE").into_iter().chain(paths("HOME").pop().map(|home| home.join(".local")));
    let prefixes = (paths("VIRTUAL_ENV").into_iter().chain(paths("CONDA_PREFIX")))
        .chain(paths("PATH").into_iter().flat_map(|bin| python_prefixes(&bin)))
        .chain(user_base.take(1));
    let toolkits = paths("CUDA_HOME").into_iter().chain(paths("CUDA_PATH")).chain([DEFAULT_TOOLKIT.into()]);

    let folders = (paths("HOME").into_iter().flat_map(|home| under_prefix(&home.join(OWN_PREFIX))))
        .chain(paths("PYTHONPATH").into_iter().flat_map(pip_folders))
        .chain(prefixes.flat_map(|prefix| under_prefix(&prefix)))
        .chain(toolkits.map(|toolkit| toolkit.join("lib64")));
    let mut seen = HashSet::new();
    folders.filter(|folder| folder.canonicalize().is_ok_and(|real| seen.insert(real))).collect()
}

/// The installations that a `python3` in this folder may start.
fn python_prefixes(bin: &Path) -> Vec<PathBuf> {
    let (Ok(real), Some(prefix)) = (bin.join("python3").canonicalize(), bin.parent()) else { return Vec::new() };
    if bin.ends_with("shims") {
        // Only pyenv or asdf knows which one a shim stands for.
        return ["versions", "installs/python"].iter().flat_map(|all| children(&prefix.join(all), "")).collect();
    }
    // A virtual environment links to its base, and `/bin` to `/usr/bin`.
    [Some(prefix), real.ancestors().nth(2)].into_iter().flatten().map(PathBuf::from).collect()
}

fn under_prefix(prefix: &Path) -> Vec<PathBuf> {
    // Debian's pip installs under `local`, and Fedora's in `lib64`.
    let pythons = ["lib", "lib64", "local/lib", "local/lib64"].map(|lib| children(&prefix.join(lib), "python3"));
    let sites =
        pythons.iter().flatten().flat_map(|python| ["site-packages", "dist-packages"].map(|at| python.join(at)));
    let conda = prefix.join("conda-meta").is_dir().then(|| prefix.join("lib"));
    sites.flat_map(pip_folders).chain(conda).collect()
}

fn pip_folders(site: PathBuf) -> [PathBuf; PIP_FOLDERS.len()] {
    PIP_FOLDERS.map(|package| site.join("nvidia").join(package).join("lib"))
}

/// The entries whose names start so. Of numbered ones, the highest comes first.
pub(super) fn children(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.retain(|name| name.starts_with(start));
    names.sort_by_cached_key(|name| {
        let numbers = name.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
        (numbers.collect::<Vec<u64>>(), name.clone())
    });
    names.into_iter().rev().map(|name| folder.join(name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes the files, and gives the folders found among them. In the variables, `~` is their root.
    fn found(files: &[&str], variables: &[(&str, &str)]) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        for file in files.iter().map(|file| root.path().join(file)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        let variable = |name: &str| {
            let (_, value) = variables.iter().find(|(key, _)| *key == name)?;
            Some(value.replace('~', root.path().to_str().unwrap()).into())
        };
        let within = |folder: PathBuf| Some(folder.strip_prefix(&root).ok()?.to_str()?.to_owned());
        list(variable).into_iter().filter_map(within).collect()
    }

    #[test]
    fn our_own_folder_and_the_active_environment_come_before_the_rest() {
        let expected = [
            "home/.local/share/ebbtide/local/lib/python3.11/dist-packages/nvidia/cudnn/lib",
            "target/nvidia/cublas/lib",
            "venv/lib/python3.12/site-packages/nvidia/cu13/lib",
            "venv/lib/python3.12/site-packages/nvidia/cudnn/lib",
            "conda/lib",
            "usr/local/lib/python3.11/dist-packages/nvidia/cuda_nvrtc/lib",
            "pyenv/versions/3.12.1/lib/python3.12/site-packages/nvidia/cudnn/lib",
            "home/.local/lib/python3.10/site-packages/nvidia/cudnn/lib",
            "home/.local/lib/python3.9/site-packages/nvidia/cudnn/lib",
            "toolkit/lib64",
        ];
        let libraries = expected.map(|folder| format!("{folder}/library.so"));
        let others = ["venv/bin/python3", "usr/bin/python3", "pyenv/shims/python3", "conda/conda-meta/history"];
        let files: Vec<_> = libraries.iter().map(String::as_str).chain(others).collect();
        let variables = [
            ("PYTHONPATH", "~/target"),
            ("VIRTUAL_ENV", "~/venv"),
            ("CONDA_PREFIX", "~/conda"),
            ("PATH", "~/venv/bin:~/usr/bin:~/pyenv/shims"),
            ("HOME", "~/home"),
            ("CUDA_HOME", "~/toolkit"),
        ];
        assert_eq!(found(&files, &variables), expected);
    }

    #[test]
    fn a_folder_on_the_path_counts_only_with_a_python() {
        let folder = "env/lib/python3.12/site-packages/nvidia/cu13/lib";
        let library = format!("{folder}/library.so");
        assert_eq!(found(&[&library, "env/bin/python3"], &[("PATH", "~/env/bin")]), [folder]);
        assert!(found(&[&library, "env/bin/other"], &[("PATH", "~/env/bin")]).is_empty());
    }
}
