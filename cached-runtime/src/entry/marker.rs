//! The key that stands for a name which entries depend on.

use crate::key::Name;

/// A name's marker is stored under the name and this. No key part renders to it.
pub(crate) const MARKER_SUFFIX: &str = "%dep";

pub(crate) fn marker_of(name: &str) -> Name {
    [name, MARKER_SUFFIX].concat().into()
}
