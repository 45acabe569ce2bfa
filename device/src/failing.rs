use std::ops::Range;

/// The requests that a test wants refused, counted from the next.
#[derive(Default)]
pub(crate) struct Failing(pub Range<usize>);

impl Failing {
    /// Counts a request, and says whether it is one of them.
    pub fn refuses_next(&mut self) -> bool {
        let fails = self.0.contains(&0);
        self.0 = self.0.start.saturating_sub(1)..self.0.end.saturating_sub(1);
        fails
    }
}
