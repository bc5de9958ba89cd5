//! A set of prefixes that is quick to match a name against.

use super::Name;

/// In order, and with none that another covers, so only the last one before a name can match it.
#[derive(Clone, Default)]
pub(crate) struct Prefixes(Vec<Name>);

impl FromIterator<Name> for Prefixes {
    fn from_iter<I: IntoIterator<Item = Name>>(prefixes: I) -> Self {
        let mut prefixes = Vec::from_iter(prefixes);
        prefixes.sort();
        prefixes.dedup_by(|longer, shorter| longer.starts_with(&**shorter));
        Self(prefixes)
    }
}

impl std::ops::Deref for Prefixes {
    type Target = [Name];

    fn deref(&self) -> &[Name] {
        &self.0
    }
}

impl Prefixes {
    pub fn add(&mut self, more: impl IntoIterator<Item = Name>) {
        *self = self.0.drain(..).chain(more).collect();
    }

    pub fn matches(&self, name: &str) -> bool {
        let before = &self[..self.partition_point(|prefix| **prefix <= *name)];
        before.last().is_some_and(|prefix| name.starts_with(&**prefix))
    }

    /// What they all start with.
    pub fn stem(&self) -> &str {
        self.first().zip(self.last()).map_or("", |(first, last)| common_start(first, last))
    }
}

/// Sorts `names` into a few hundred groups at most, whose members have as long a start in common as can be.
/// Gives each group's common start, and its size. Names with no common start are never grouped.
pub(crate) fn group_by_prefix(mut names: Vec<Name>) -> Vec<(Name, usize)> {
    let most = (names.len() / 4).clamp(1, 256);
    names.sort_unstable();
    let mut shared =
        Vec::from_iter(names.windows(2).map(|pair| common_start(&pair[0], &pair[1]).len()));
    shared.sort_unstable();
    let least = shared.get(most - 1).map_or(usize::MAX, |len| 1.max(*len));
    let groups = names.chunk_by(|a, b| common_start(a, b).len() >= least);
    groups
        .map(|group| (common_start(&group[0], &group[group.len() - 1]).into(), group.len()))
        .collect()
}

fn common_start<'a>(a: &'a str, b: &str) -> &'a str {
    let same = a.chars().zip(b.chars()).take_while(|(a, b)| a == b);
    &a[..same.map(|(c, _)| c.len_utf8()).sum()]
}
