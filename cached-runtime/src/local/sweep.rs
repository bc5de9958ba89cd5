//! The search for expired entries, which runs only when there can be any.

use std::time::Duration;

use tokio::time::Instant;

use super::Id;
use super::holders::Holders;

/// Places that one hold of the lock searches.
const STEP: usize = 1_024;
const PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Sweep {
    due: Option<Instant>,
    /// Where the running search has got to.
    place: Option<usize>,
}

impl Sweep {
    pub fn not_after(&mut self, due: Instant) {
        self.due = Some(self.due.map_or(due, |other| other.min(due)));
    }

    pub fn is_running(&self) -> bool {
        self.place.is_some()
    }

    /// Takes one step, if a search is running or due, and returns what has expired.
    pub fn step(&mut self, holders: &mut Holders) -> Vec<Id> {
        let (now, mut expired) = (Instant::now(), Vec::new());
        let Some(from) = self.place.or_else(|| self.due.take_if(|due| *due <= now).map(|_| 0))
        else {
            return expired;
        };
        let to = holders.places().min(from + STEP);
        for place in from..to {
            match holders.entry_at(place) {
                Some((id, _, entry)) if entry.expires <= now => expired.push(id),
                Some((.., entry)) => self.not_after(entry.expires.max(now + PAUSE)),
                None => {}
            }
        }
        self.place = Some(to).filter(|to| *to < holders.places());
        expired
    }
}
