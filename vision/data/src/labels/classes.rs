//! Which categories are the classes of a data set.

use std::collections::{BTreeSet, HashMap};

use super::entry::Entry;
use super::scalar::Id;
use super::spelling::Spellings;
use super::{CheckOptions, Problem};

const MAX_CLASSES: usize = 10_000;
pub(super) const CROWD_ADVICE: &str = "if they are single objects, give --crowds-as-objects";

/// Settles the classes, and turns each object's category into its label.
pub(super) fn label(
    entries: &mut [Entry],
    categories: &[(Id, String)],
    options: &CheckOptions,
    file: &str,
    problems: &mut Vec<Problem>,
) -> Vec<String> {
    let given = options.classes.as_deref();
    let (mut counts, mut crowded) = (vec![0; categories.len()], BTreeSet::new());
    for object in entries.iter().flat_map(|entry| &entry.objects) {
        match object.crowd {
            true => _ = crowded.insert(&categories[object.class as usize].1),
            false => counts[object.class as usize] += 1,
        }
    }
    let used = || categories.iter().zip(&counts).filter(|(_, count)| **count > 0);
    let (mut first_ids, mut classes) = (HashMap::new(), Vec::new());
    for ((id, name), _) in used() {
        match *first_ids.entry(name).or_insert(id) {
            first if first == id => classes.push(name.clone()),
            first => {
                let cause = format!("categories {first} and {id} are both named {name:?}");
                problems.push(Problem::warning(file, cause, "they are one class"));
            }
        }
    }
    if classes.len() > MAX_CLASSES {
        let cause = format!("its {} classes are past the limit of {MAX_CLASSES}", classes.len());
        problems.push(Problem::refusal(file, cause));
    }
    // A model would never learn such a class. A set to score on may well lack one.
    if given.is_none() && !options.literal_labels && !classes.is_empty() {
        for name in crowded.into_iter().filter(|name| !first_ids.contains_key(name)) {
            let cause = format!("every {name:?} is a crowd region (iscrowd is 1), and those are not trained on");
            problems.push(Problem::refusal(file, format!("{cause}; {CROWD_ADVICE}")));
        }
    }
    let labels: Spellings<u32> = given.unwrap_or(&classes).iter().zip(1..).collect();
    if let Some(given) = given {
        if !classes.is_empty() && classes.iter().all(|name| labels.get(name).is_none()) {
            let [own, given] = [&classes[..], given].map(|names| &names[..names.len().min(10)]);
            problems.push(Problem::refusal(file, format!("its classes {own:?} hold none of the expected {given:?}")));
        }
        classes = given.to_vec();
    }
    for ((_, name), count) in used().filter(|((_, name), _)| labels.get(name).is_none()) {
        let cause = format!("{name:?} is not one of the expected classes");
        problems.push(Problem::warning(file, cause, &format!("its {count} objects are left out")));
    }
    let labels: Vec<_> = categories.iter().map(|(_, name)| labels.get(name).copied()).collect();
    for entry in entries {
        entry.objects.retain_mut(|object| labels[object.class as usize].map(|label| object.class = label).is_some());
    }
    classes
}
