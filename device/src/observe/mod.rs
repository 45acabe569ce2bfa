//! Telling where a device's memory and time go.

mod ceilings;
mod chart;
mod ledger;
mod place;
mod profile;
mod recording;
mod report;
mod timeline;

pub use ceilings::Ceilings;
pub(crate) use ledger::Ledger;
pub use place::{Phase, Place, scope};
pub use profile::{Profile, ProfileRow};
pub(crate) use recording::Recorder;
pub use report::{Category, Holder, MemoryReport};
pub use timeline::{Timeline, TimelinePoint};
