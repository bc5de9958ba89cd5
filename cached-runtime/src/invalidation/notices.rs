//! The messages by which instances tell each other of invalidations.

use bytes::Bytes;

use super::{Invalidator, Targets};
use crate::key::Name;

impl Invalidator {
    /// A MessagePack array of the sender's id, the keys and the prefixes.
    pub(super) fn notice(&self, keys: &[Name], prefixes: &[Name]) -> Bytes {
        rmp_serde::to_vec(&(self.id, keys, prefixes)).unwrap_or_default().into()
    }

    pub(super) fn receive(&self, notice: &[u8]) {
        match rmp_serde::from_slice::<(u128, Vec<Name>, _)>(notice) {
            Ok((sender, ..)) if sender == self.id => {}
            Ok((_, keys, prefixes)) => self.apply_locally(&Targets { keys, prefixes }),
            // It could have named anything.
            Err(_) => self.apply_locally(&Targets::everything()),
        }
    }
}
