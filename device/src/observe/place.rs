use std::{cell::RefCell, fmt, panic::Location, sync::Arc};

use serde::Serialize;

/// The part of a step that a kernel belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// Anything outside `backward`, the optimiser included.
    #[default]
    Forward,
    /// Making a saved value again, after a checkpoint or a budget dropped it.
    Recompute,
    /// A backward rule.
    Backward,
}

impl Phase {
    /// This thread's, without the cost of copying its whole place.
    pub(crate) fn current() -> Self {
        CURRENT.with_borrow(|place| place.phase)
    }
}

/// Where in the program a thread is, as far as reports care.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "hidden from the manual")]
pub struct Place {
    pub module: Option<Arc<str>>,
    pub line: Option<&'static Location<'static>>,
    pub phase: Phase,
}

thread_local! {
    static CURRENT: RefCell<Place> = RefCell::default();
}

/// Names the ops that `work` runs on this thread, in memory reports and profiles. Nested names join with dots.
/// Outside any scope, an op goes by its source line.
pub fn scope<R>(name: &str, work: impl FnOnce() -> R) -> R {
    let outer = Place::current();
    let module = outer.module.as_ref().map_or_else(|| name.into(), |outer| format!("{outer}.{name}").into());
    Place { module: Some(module), ..outer }.enter(work)
}

impl Place {
    /// This thread's.
    #[inline]
    pub fn current() -> Self {
        CURRENT.with_borrow(Self::clone)
    }

    /// The caller's. Backward rules keep the line of their op.
    #[track_caller]
    #[inline]
    pub fn here() -> Self {
        let place = Self::current();
        Self { line: place.line.or(Some(Location::caller())), ..place }
    }

    /// Runs `work` as if it stood here.
    pub fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        struct Restore(Place);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(std::mem::take(&mut self.0));
            }
        }
        let _restore = Restore(CURRENT.replace(self));
        work()
    }

    pub(crate) fn name(&self) -> String {
        match (&self.module, self.line) {
            (Some(module), _) => module.to_string(),
            (None, Some(line)) => format!("{}:{}", line.file(), line.line()),
            (None, None) => "unnamed".into(),
        }
    }
}

/// Its line, and its module if it has one.
impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Self { module: None, ..self.clone() }.name())?;
        self.module.iter().try_for_each(|module| write!(f, " ({module})"))
    }
}
