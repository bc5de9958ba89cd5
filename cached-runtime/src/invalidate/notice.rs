//! The message that tells other instances of an invalidation: a MessagePack array of the
//! sender's id, the keys and the prefixes.

use bytes::Bytes;

use super::{Invalidator, Targets};
use crate::key::Name;

impl Invalidator {
    pub(super) fn notice(&self, keys: &[Name], prefixes: &[Name]) -> Option<Bytes> {
        Some(rmp_serde::to_vec(&(self.id, keys, prefixes)).unwrap_or_default().into())
    }

    pub(super) fn receive(&self, notice: &[u8]) {
        let names = |texts: Vec<&str>| texts.into_iter().map(Name::from).collect();
        match rmp_serde::from_slice::<(u128, Vec<&str>, Vec<&str>)>(notice) {
            Ok((sender, ..)) if sender == self.id => {}
            Ok((_, keys, prefixes)) => {
                self.forget(&Targets { keys: names(keys), prefixes: names(prefixes) })
            }
            // It could have named anything.
            Err(_) => self.forget(&Targets::everything()),
        }
    }
}
