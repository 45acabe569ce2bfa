//! NVRTC runs without a GPU, so any machine can check that the kernels compile.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
};

use ebbtide_cuda::{CudaSetup, chain_code, compile};
use ebbtide_device::{
    DType, Error,
    kernels::{Chain, MapOp, Source, Term},
};

fn kernel_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().unwrap().is_dir() && name != "target" && !name.starts_with('.') {
            files.extend(kernel_files(&entry.path()));
        } else if name.ends_with(".cu") {
            files.push(entry.path());
        }
    }
    files
}

/// The file after the headers beside it, in the order of their names. A launcher joins those that it needs likewise.
fn with_headers(file: &Path) -> String {
    let beside = fs::read_dir(file.parent().unwrap()).unwrap().map(|entry| entry.unwrap().path());
    let is_header = |path: &PathBuf| path.extension().is_some_and(|end| end == "cuh") && !path.ends_with("prelude.cuh");
    let mut parts: Vec<_> = beside.filter(is_header).collect();
    parts.sort();
    parts.push(file.into());
    parts.iter().map(|part| format!("#line 1 {part:?}\n{}\n", fs::read_to_string(part).unwrap())).collect()
}

/// NVRTC 12 is for the cards that 13 has dropped, and comes with many a PyTorch. CI runs this with both.
fn cards() -> &'static [u32] {
    let nvrtc = CudaSetup::find().libraries.remove(0).version.unwrap();
    if nvrtc.starts_with("12.") { &[61, 70, 80, 89] } else { &[75, 80, 86, 90, 100, 120] }
}

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_in_the_workspace_compiles() {
    let files = kernel_files(Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap());
    assert!(files.iter().any(|file| file.ends_with("move_down.cu")));
    // A file that tests `GENERAL` is compiled both ways. See `maps.cuh`.
    let plain = files.iter().filter(|file| fs::read_to_string(file).unwrap().contains("GENERAL"));
    let sources = files.iter().map(|file| (file, "")).chain(plain.map(|file| (file, "#define GENERAL false\n")));
    let sources = Vec::from_iter(sources.map(|(file, before)| (file, before.to_owned() + &with_headers(file))));
    let failures_for = |arch| {
        let compiled = sources.iter().map(|(file, code)| compile(&file.to_string_lossy(), code, arch));
        let checked = compiled.map(|result| result.map(|cubin| assert!(cubin.starts_with(b"\x7fELF"))));
        Vec::from_iter(checked.filter_map(Result::err).map(|error| error.to_string()))
    };
    let failures = thread::scope(|scope| {
        let threads = Vec::from_iter(cards().iter().map(|&arch| scope.spawn(move || failures_for(arch))));
        Vec::from_iter(threads.into_iter().flat_map(|thread| thread.join().unwrap()))
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Each op takes the result of the one before, so that the compiler drops none.
fn chain_of(ops: &[MapOp], dtypes: &[DType]) -> Chain {
    let mut terms = Vec::from_iter((0..3).map(|input| Term { source: Source::Input(input), dtype: dtypes[input % 2] }));
    for (&op, &dtype) in ops.iter().zip(dtypes.iter().cycle()) {
        terms.push(Term { source: Source::Op(op, [terms.len() as u8 - 1, 0, 1]), dtype });
    }
    Chain { results: [terms.len() as u8 - 1, 3].into_iter().collect(), terms, ..Chain::default() }
}

#[test]
#[ignore = "needs NVRTC"]
fn every_elementwise_op_compiles() {
    let bits =
        [MapOp::Fill(0.0), MapOp::Count { start: 0 }, MapOp::Bernoulli { seed: 0, probability: 0.5 }, MapOp::Copy];
    let ops = [&bits[..], &MapOp::all(1.0)].concat();
    let chains = [chain_of(&ops, &[DType::BF16, DType::F16, DType::F32]), chain_of(&ops, &[DType::I32, DType::U8])];
    for (&arch, is_wide) in cards().iter().zip([false, true].into_iter().cycle()) {
        for chain in &chains {
            compile("a chain", &chain_code(chain, is_wide), arch).unwrap_or_else(|error| panic!("{error}"));
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_mistake_is_reported_at_its_own_line() {
    let error = compile("mine.cu", "\n__global__ void f() { nonsense(); }", 90).unwrap_err();
    assert!(matches!(&error, Error::Invalid(log) if log.contains("mine.cu(2)") && log.contains("nonsense")), "{error}");
}

#[test]
#[ignore = "needs NVRTC"]
fn an_unknown_card_is_unavailable() {
    let error = compile("mine.cu", "", 11).unwrap_err();
    assert!(matches!(&error, Error::Unavailable(message) if message.contains("sm_11: a card before sm_75")), "{error}");
}
