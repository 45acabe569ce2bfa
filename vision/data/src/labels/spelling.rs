//! Names that Windows and macOS take for the same, though they differ in case or in Unicode form.

use std::collections::HashMap;

use unicode_normalization::UnicodeNormalization;

/// A map that also finds a name by another spelling, if that leaves no choice.
pub(super) struct Spellings<T>(HashMap<String, Vec<(String, T)>>);

impl<T> Spellings<T> {
    pub(super) fn get(&self, name: &str) -> Option<&T> {
        match &self.0.get(&folded(name))?[..] {
            [(_, only)] => Some(only),
            several => {
                let exact = several.iter().find(|(own, _)| own == name);
                exact.or_else(|| several.iter().find(|(own, _)| own.nfc().eq(name.nfc()))).map(|(_, value)| value)
            }
        }
    }
}

impl<S: AsRef<str>, T> FromIterator<(S, T)> for Spellings<T> {
    fn from_iter<I: IntoIterator<Item = (S, T)>>(entries: I) -> Self {
        let mut map = HashMap::<_, Vec<_>>::new();
        for (name, value) in entries {
            map.entry(folded(name.as_ref())).or_default().push((name.as_ref().to_owned(), value));
        }
        Self(map)
    }
}

fn folded(name: &str) -> String {
    name.nfd().flat_map(char::to_lowercase).collect()
}
