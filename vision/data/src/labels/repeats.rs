//! Objects that are labelled twice, as after a double click or a merge of two exports.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use super::Problem;
use super::entry::Entry;
use super::object::Object;

/// Keeps the first of the objects that have one class and the same pixels.
pub(super) fn leave_out(entry: &mut Entry, problems: &mut Vec<Problem>) {
    let kind = |object: &Object| (object.class, object.crowd, object.pixels);
    let mut counts = HashMap::<_, usize>::new();
    entry.objects.iter().for_each(|object| *counts.entry(kind(object)).or_default() += 1);
    let (hasher, mut firsts) = (RandomState::new(), HashMap::<_, Box<str>>::new());
    entry.objects.retain(|object| {
        // Only objects of equal area are drawn again.
        let Some(Ok(mask)) = (counts[&kind(object)] > 1).then(|| object.outline.mask(entry.size)) else { return true };
        let key = (kind(object), mask.window(), hasher.hash_one(mask.bits()));
        let Some(first) = firsts.get(&key) else { return firsts.insert(key, object.title.clone()).is_none() };
        let problem = Problem::warning(&entry.name, format!("it repeats annotation {first}"), "it counts once");
        problems.push(problem.of(object.title.to_string()));
        false
    });
}
