//! What the attribute knows about a function at compile time.

mod catalog;
mod site;

use std::sync::OnceLock;
use std::time::Duration;

#[cfg(feature = "known-keys")]
pub(crate) use catalog::pattern_of;
pub use catalog::{CatalogEntry, Evicts, Registered, catalog};
pub(crate) use catalog::{find_clash, warn_of_near_misses};
pub use site::Site;

/// Stands for any placeholder in a template's `pattern`.
pub(crate) const PLACEHOLDER: &str = "<>";

/// Ten years. Longer times are cut to it, so that no deadline overflows.
pub(crate) const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// All entries of one annotated function. Each expansion holds one in a `static`.
#[doc(hidden)]
pub struct Family {
    pub template: &'static str,
    /// The template with the names of its placeholders left out.
    pub pattern: &'static str,
    /// The patterns of the `depends_on` option.
    pub dependencies: &'static [&'static str],
    pub function: &'static str,
    pub file: &'static str,
    pub line: u32,
    pub shared: bool,
    pub version: u32,
    /// Whether `l1_ttl`, `l2_ttl` and `null_ttl` are expressions, which each miss evaluates.
    pub computed: [bool; 3],
    pub rules: Rules,
    pub sites: OnceLock<Site>,
}

/// A family's times and limits. Zero means off.
#[derive(Clone, Copy)]
#[doc(hidden)]
pub struct Rules {
    pub l1_ttl: Duration,
    pub l2_ttl: Duration,
    pub null_ttl: Duration,
    pub hot_l1_ttl: Duration,
    pub stale_while_revalidate: Duration,
    pub stale_if_error: Duration,
    pub max_wait: Duration,
    pub shed_after: Duration,
    /// The time between loads that `load_rate` comes to.
    pub load_interval: Duration,
    pub max_loads: usize,
}

impl Rules {
    pub const DEFAULT: Self = Self {
        l1_ttl: Duration::ZERO,
        l2_ttl: Duration::ZERO,
        null_ttl: Duration::ZERO,
        hot_l1_ttl: Duration::ZERO,
        stale_while_revalidate: Duration::ZERO,
        stale_if_error: Duration::ZERO,
        max_wait: Duration::from_secs(10),
        shed_after: Duration::ZERO,
        load_interval: Duration::ZERO,
        max_loads: 0,
    };

    /// Cuts the times that are given at run time. The macro has checked the others.
    pub(crate) fn bounded(mut self) -> Self {
        for time in [&mut self.l1_ttl, &mut self.l2_ttl, &mut self.hot_l1_ttl, &mut self.max_wait] {
            *time = FOREVER.min(*time);
        }
        self
    }

    /// How long an entry outlasts its freshness in L2.
    pub(crate) fn stale_window(&self) -> Duration {
        self.stale_while_revalidate.max(self.stale_if_error)
    }

    /// How long a value counts as fresh, or zero if it is not to be stored.
    pub(crate) fn lifetime(&self, expiry: Expiry) -> Duration {
        let longest =
            if self.l2_ttl.is_zero() { self.l1_ttl.max(self.hot_l1_ttl) } else { self.l2_ttl };
        match expiry {
            Expiry::Normal => longest,
            Expiry::Null => longest.min(self.null_ttl),
            Expiry::After(ttl) => longest.min(ttl),
            Expiry::DontStore => Duration::ZERO,
        }
    }
}

/// How long a loaded value is kept. The function in the `expiry` option returns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    /// For `l1_ttl` and `l2_ttl`.
    Normal,
    /// The value means "nothing": keep it for `null_ttl`, or not at all without one.
    Null,
    /// For this long at most. `l1_ttl` and `l2_ttl` remain upper bounds.
    After(Duration),
    /// Answer the callers that are waiting, and keep nothing.
    DontStore,
}
