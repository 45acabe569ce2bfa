use std::{collections::BTreeMap, fs, io, path::Path};

use ebbtide_autograd::Param;
use ebbtide_device::{AtomicFile, Bytes, Error, Result};
use serde_json::json;

use super::{
    expect_distinct_names,
    index::{INDEX_FILE, Index, MAX_SHARDS, SINGLE_FILE},
    save::{save_weights, stage_module},
};
use crate::{Module, Selection};

/// Writes a module's parameters into `folder` as Hugging Face's `transformers` does: as `model.safetensors` if they fit
/// in `shard_size`, and otherwise as shards with a `model.safetensors.index.json`. A larger tensor gets a shard of its
/// own. Each file is as [`save_weights`] writes it, a tensor at a time. The folder is made if need be.
///
/// It replaces the model that the folder held, in either form, and touches no other file. Until the new one is whole,
/// the folder opens as the earlier one.
pub fn save_shards(module: &dyn Module, folder: impl AsRef<Path>, shard_size: Bytes) -> Result<()> {
    let (folder, parameters) = (folder.as_ref(), module.parameters());
    expect_distinct_names(&parameters, folder)?;
    let shards = split(&parameters, shard_size);
    if shards.len() > MAX_SHARDS {
        let cause = format!("shards of {shard_size} would be {}, past the limit of {MAX_SHARDS}", shards.len());
        return Err(Error::file(folder, cause));
    }
    fs::create_dir_all(folder).map_err(|cause| Error::file(folder, cause))?;
    let earlier = Index::open(&folder.join(INDEX_FILE)).ok();
    // An index from elsewhere may name any file.
    let is_shard = |name: &&str| name.starts_with("model-") && name.ends_with(".safetensors");
    let earlier_shards = earlier.iter().flat_map(Index::shards).filter(is_shard);
    let mut outdated = Vec::from_iter(earlier_shards.filter(|name| folder.join(name).is_file()));
    if shards.len() > 1 {
        write_with_index(&shards, folder)?;
        outdated.insert(0, SINGLE_FILE);
    } else {
        save_weights(module, folder.join(SINGLE_FILE), &[])?;
        outdated.insert(0, INDEX_FILE);
    }
    outdated.into_iter().try_for_each(|name| match fs::remove_file(folder.join(name)) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(Error::file(folder.join(name), format!("this part of the earlier model cannot be removed: {cause}")))
        }
        _ => Ok(()),
    })
}

type Shard<'a> = &'a [(String, Param)];

fn bytes_of((_, param): &(String, Param)) -> usize {
    let value = param.tensor();
    value.count() * value.dtype().size()
}

fn split(mut rest: Shard<'_>, shard_size: Bytes) -> Vec<Shard<'_>> {
    let mut shards = Vec::new();
    while !rest.is_empty() {
        let mut total = 0;
        let fitting = rest.iter().take_while(|named| {
            total += bytes_of(named);
            total <= shard_size.0
        });
        let shard;
        (shard, rest) = rest.split_at(fitting.count().max(1));
        shards.push(shard);
    }
    shards
}

/// No shard takes the name of a file that is there, so the index alone switches from the earlier model to this one.
fn write_with_index(shards: &[Shard<'_>], folder: &Path) -> Result<()> {
    let names_for = |attempt: usize| {
        let (count, mark) = (shards.len(), if attempt == 0 { String::new() } else { format!(".{attempt}") });
        Vec::from_iter((1..=count).map(|number| format!("model-{number:05}-of-{count:05}{mark}.safetensors")))
    };
    let are_free = |names: &Vec<String>| names.iter().all(|name| !folder.join(name).exists());
    let names = (0..).map(names_for).find(are_free).expect("a folder holds only so many files");

    let (mut files, mut weight_map) = (Vec::new(), BTreeMap::new());
    for (shard, name) in shards.iter().zip(&names) {
        files.push(stage_module(&Selection::from_iter(shard.iter().cloned()), Vec::new(), &folder.join(name), &[])?);
        weight_map.extend(shard.iter().map(|(tensor, _)| (tensor, name)));
    }
    let total_size: usize = shards.iter().copied().flatten().map(bytes_of).sum();
    let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
    let shards = files.into_iter().try_for_each(AtomicFile::commit);
    shards
        .and_then(|()| AtomicFile::write(&folder.join(INDEX_FILE), format!("{index:#}\n").as_bytes()))
        .map_err(|cause| Error::file(folder, cause))
}
