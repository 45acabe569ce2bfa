use std::hash::{DefaultHasher, Hash, Hasher};

/// The same in every process of one program.
pub(crate) fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
