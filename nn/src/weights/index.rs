//! The index of a model in several files, as Hugging Face's `transformers` writes it: the shard of each tensor.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs, io,
    path::Path,
};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess},
};

use super::{
    checksum,
    contents::{Contents, StoredTensor},
    json::read_json,
};

/// The weights in a model's folder, which win over an index.
pub(super) const SINGLE_FILE: &str = "model.safetensors";
pub(super) const INDEX_FILE: &str = "model.safetensors.index.json";
/// Each stays open, and a process may usually have 1,024 open files.
pub(super) const MAX_SHARDS: usize = 1000;

#[derive(Deserialize)]
pub(super) struct Index {
    #[serde(deserialize_with = "without_repeats")]
    weight_map: BTreeMap<String, String>,
}

impl Index {
    pub fn open(path: &Path) -> io::Result<Self> {
        let index: Self = read_json(path).map_err(io::Error::other)?;
        let shards = index.shards();
        let leaves_folder = |name: &str| name.contains('\\') || Path::new(name).file_name() != Some(name.as_ref());
        let cause = if let Some(name) = shards.iter().find(|name| leaves_folder(name)) {
            format!("its shard {name:?} is no file name: a shard must lie in the folder of its index")
        } else if !(1..=MAX_SHARDS).contains(&shards.len()) {
            format!("it names {} shards, and an index has 1 to {MAX_SHARDS}", shards.len())
        } else {
            return Ok(index);
        };
        Err(io::Error::other(cause))
    }

    /// Their names, none of which leaves the folder.
    pub fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }

    /// The tensors of all the shards, which must be just those that it lists, and the first shard's metadata.
    pub fn join(&self, folder: &Path, open: fn(&Path) -> io::Result<Contents>) -> io::Result<Contents> {
        let (mut tensors, mut first_metadata) = (BTreeMap::new(), None);
        for shard in self.shards() {
            let path = folder.join(shard);
            let refuse = |cause: String| Err(io::Error::other(format!("its shard {shard} {cause}")));
            // Links are followed: in Hugging Face's cache every file is one. Opening a pipe would hang.
            match fs::metadata(&path) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => return refuse("is missing".into()),
                Ok(found) if !found.is_file() => return refuse("is no file".into()),
                _ => {}
            }
            let contents = open(&path).map_err(|cause| within(shard, cause))?;
            first_metadata.get_or_insert(contents.metadata);
            for (name, StoredTensor { dtype, shape, has_checksum, read }) in contents.tensors {
                match self.weight_map.get(&name) {
                    None => return refuse(format!("holds `{name}`, which the index does not list")),
                    Some(home) if home != shard => {
                        return refuse(format!("holds `{name}`, which the index puts in {home}"));
                    }
                    Some(_) => {}
                }
                let shard = shard.to_owned();
                let read = Box::new(move || read().map_err(|cause| within(&shard, cause)));
                tensors.insert(name, StoredTensor { dtype, shape, has_checksum, read });
            }
        }
        if let Some((name, shard)) = self.weight_map.iter().find(|(name, _)| !tensors.contains_key(*name)) {
            return Err(io::Error::other(format!("its shard {shard} lacks `{name}`, which the index puts there")));
        }
        let mut metadata = first_metadata.unwrap_or_default();
        metadata.remove(checksum::KEY);
        Ok(Contents { tensors: tensors.into_iter().collect(), metadata })
    }
}

fn within(shard: &str, cause: io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("its shard {shard}: {cause}"))
}

/// A plain map would keep the last entry of a name, and say nothing.
fn without_repeats<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, String>, D::Error> {
    struct Entries;
    impl<'de> de::Visitor<'de> for Entries {
        type Value = BTreeMap<String, String>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a map from tensors to shards")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
            let mut map = BTreeMap::new();
            while let Some((name, shard)) = entries.next_entry::<String, String>()? {
                if map.insert(name.clone(), shard).is_some() {
                    return Err(de::Error::custom(format!("`{name}` is listed twice")));
                }
            }
            Ok(map)
        }
    }
    deserializer.deserialize_map(Entries)
}
