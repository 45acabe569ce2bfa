//! Reading an equation of `einsum`.

use std::collections::BTreeMap;

use crate::Tensor;

/// The name of an axis. The order is that of an output that the equation leaves out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Label {
    /// One that `...` stands for. The last is -1, so that they broadcast as shapes do.
    Unnamed(isize),
    Letter(char),
}

pub(super) struct Equation {
    /// For each axis of each operand.
    pub inputs: Vec<Vec<Label>>,
    pub output: Vec<Label>,
}

impl Equation {
    /// The error says why the text does not fit the operands.
    pub fn parse(text: &str, operands: &[Tensor]) -> Result<Self, String> {
        let text = text.replace(' ', "");
        let (inputs, output) = text.split_once("->").map_or((&*text, None), |(inputs, output)| (inputs, Some(output)));
        let terms = Vec::from_iter(inputs.split(','));
        if terms.len() != operands.len() {
            return Err(format!("it has {} terms for {} operands", terms.len(), operands.len()));
        }
        // Each label's size, and how often it comes up.
        let (mut seen, mut inputs) = (BTreeMap::<Label, (usize, usize)>::new(), Vec::new());
        for (term, operand) in terms.into_iter().zip(operands) {
            let shape = operand.shape();
            let labels = labels_of(term, shape.len().saturating_sub(term.replace("...", "").len()))?;
            if labels.len() != shape.len() {
                return Err(format!("`{term}` does not name the {} axes of {operand:?}", shape.len()));
            }
            for (label, &size) in labels.iter().zip(shape.iter()) {
                let (known, times) = seen.entry(*label).or_insert((size, 0));
                let first = labels.iter().position(|other| other == label).expect("it is among them");
                if shape[first] != size || (*known != size && *known != 1 && size != 1) {
                    let name = if let Label::Letter(letter) = label { letter.to_string() } else { "...".into() };
                    let other = if shape[first] != size { shape[first] } else { *known };
                    return Err(format!("`{name}` has the sizes {other} and {size}"));
                }
                (*known, *times) = (if size == 1 { *known } else { size }, *times + 1);
            }
            inputs.push(labels);
        }
        let is_unnamed = |label: &Label| matches!(label, Label::Unnamed(_));
        let output = match output {
            Some(term) => labels_of(term, seen.keys().filter(|label| is_unnamed(label)).count())?,
            None => seen.keys().copied().filter(|label| is_unnamed(label) || seen[label].1 == 1).collect(),
        };
        for (index, label) in output.iter().enumerate() {
            let Label::Letter(letter) = label else { continue };
            if !seen.contains_key(label) {
                return Err(format!("the output has `{letter}`, which no operand has"));
            } else if output[..index].contains(label) {
                return Err(format!("the output has `{letter}` twice"));
            }
        }
        Ok(Self { inputs, output })
    }
}

/// A `...` in the term stands for `unnamed` axes.
fn labels_of(term: &str, unnamed: usize) -> Result<Vec<Label>, String> {
    let (before, after, unnamed) =
        term.split_once("...").map_or((term, "", 0), |(before, after)| (before, after, unnamed));
    if let Some(other) = before.chars().chain(after.chars()).find(|letter| !letter.is_ascii_alphabetic()) {
        return Err(format!("`{term}` holds `{other}`, and a term has only letters and at most one `...`"));
    }
    let dots = (-(unnamed as isize)..0).map(Label::Unnamed);
    Ok(before.chars().map(Label::Letter).chain(dots).chain(after.chars().map(Label::Letter)).collect())
}
