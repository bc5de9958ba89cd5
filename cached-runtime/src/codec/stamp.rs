//! Tells whether a value in memory is still the one that L2 vouches for.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Token;

/// A hash of an entry's token and of its dependencies' tokens. Any invalidation that outdates the
/// entry deletes one of those.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp(pub u64);

impl Stamp {
    pub fn of(entry: Token, markers: impl Iterator<Item = Token>) -> Self {
        let mix = |hash, token: Token| xxh3_64_with_seed(&token.0.to_le_bytes(), hash);
        Self(markers.fold(mix(0, entry), mix))
    }

    /// For a value that L2 does not vouch for yet. It equals no other stamp.
    pub fn unproven() -> Self {
        Self::of(Token::new(), std::iter::empty())
    }
}
