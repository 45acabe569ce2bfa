//! Where people type each object's class, one class gets several spellings.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use unicode_normalization::UnicodeNormalization;

use super::shapes::{Class, Drawing};
use crate::labels::Problem;
use crate::labels::scalar::Id;

/// In a name no longer than this, as a letter's or an element's, the case has a meaning.
const SYMBOL_LETTERS: usize = 2;

/// Gives the commonest spelling to names that differ only in case, in Unicode form or by a final period.
pub(super) fn unify(drawings: &mut [Drawing], source: &Path) -> Vec<Problem> {
    let mut counts = BTreeMap::<&Class, usize>::new();
    let classes = drawings.iter().flat_map(|drawing| &drawing.shapes).map(|shape| &shape.class);
    classes.filter(|(id, _)| matches!(id, Id::Text(_))).for_each(|class| *counts.entry(class).or_default() += 1);
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&((_, name), count)| (Reverse(count), name.len(), Reverse(name)));
    let (mut usual, mut respelled, mut problems) = (HashMap::new(), HashMap::new(), Vec::new());
    for (class, _) in counts {
        let first = *usual.entry(plain(&class.1)).or_insert(class);
        if first != class {
            let cause = format!("{:?} is another spelling of {:?}", class.1, first.1);
            problems.push(Problem::warning(source.display(), cause, "they are one class"));
            respelled.insert(class.clone(), first.clone());
        }
    }
    for shape in drawings.iter_mut().flat_map(|drawing| &mut drawing.shapes) {
        if let Some(class) = respelled.get(&shape.class) {
            shape.class.clone_from(class);
        }
    }
    problems
}

fn plain(name: &str) -> String {
    if name.nfc().count() <= SYMBOL_LETTERS {
        return name.nfc().collect();
    }
    String::from_iter(name.strip_suffix('.').unwrap_or(name).nfkc()).to_lowercase()
}
