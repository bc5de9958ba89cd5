//! The operators' calls.

mod inspect;
#[cfg(feature = "verify")]
mod verify;
mod warm_up;

use std::collections::BTreeMap;

pub use inspect::{HotKey, Inspection, L2State};
pub use warm_up::{WarmUp, WarmUpReport};

use crate::cache::Cache;
use crate::instance::{SwitchError, Switches};

impl Cache {
    /// The switches that are set, by template.
    pub fn switches(&self) -> BTreeMap<String, Switches> {
        self.functions().switches.lock().clone()
    }

    /// Replaces all switches on this instance. Each is named by a template as it is spelled in its
    /// attribute, or by the name of a [`Policy`](crate::Policy) that exists. They hold at once.
    ///
    /// # Errors
    /// On an unknown template, or a value out of range.
    pub fn set_switches<T: Into<String>>(
        &self,
        switches: impl IntoIterator<Item = (T, Switches)>,
    ) -> Result<(), SwitchError> {
        self.functions().set_switches(
            switches.into_iter().map(|(template, own)| (template.into(), own)).collect(),
        )
    }
}
