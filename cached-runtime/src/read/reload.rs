//! The background reload after a stale answer: the same read, run again for nobody.

use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::{Purpose, Read, Wanted};

/// The lane of reloads, which no caller takes.
const LANE: usize = usize::MAX;

impl Read {
    /// After a stale answer, becomes the read that reloads it, if that may start now.
    pub fn into_reload(mut self: Box<Self>) -> Option<(Box<Self>, OwnedSemaphorePermit)> {
        let turn =
            self.wants_reload.then(|| self.core.reloads.clone().try_acquire_owned().ok())??;
        let Wanted { name, packed, seal, declared, .. } = self.wanted.pop()?;
        let mut wanted = Wanted { lane: LANE, ..Wanted::new(name, packed, seal, declared) };
        let (now, mut directory) = (Instant::now(), self.core.local.lock());
        if directory.flight(self.site, &wanted.packed, LANE, now).is_some() {
            return None;
        }
        wanted.lead(&mut directory, self.site, self.deadline_before_load(now));
        drop(directory);
        self.wanted.push(wanted);
        (self.purpose, self.parent, self.outer, self.woke) = (Purpose::Reload, None, None, now);
        Some((self, turn))
    }

    /// No caller can cancel a reload, so one that hangs has to end by itself.
    pub fn reload_patience(&self) -> Duration {
        self.rules.max_wait.max(self.rules.stale_while_revalidate)
    }

    /// Without the lease, either someone else is reloading or the value could not be stored.
    pub(super) fn leave_unless_leased(&mut self) {
        if self.wanted[0].lease.is_none()
            && let Some(flight) = self.wanted.pop().and_then(|wanted| wanted.flight)
        {
            self.core.local.lock().land(&flight, None);
        }
    }
}
