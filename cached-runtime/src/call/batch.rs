//! A call with `each`: one entry for each id, and one run of the loader for those still missing.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::future::poll_fn;
use std::hash::Hash;
use std::ops::Index;
use std::pin::pin;

use percent_encoding::percent_decode_str;

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use super::load::poll_loader;
use super::{Call, Fallible, Outcome, Shape, Sheddable, hit};
use crate::cache::Cache;
use crate::codec::{Cacheable, downcast_value};
use crate::function::{Expiry, Instantiation, Options};
use crate::key::{Name, Packed, Parts, PerKey};
use crate::miss::{Acquired, Loaded, Permit};

/// What a batch function returns: a map. A list of pairs could hold two values for one id.
#[diagnostic::on_unimplemented(
    message = "a function with `each` returns a map from id to value, but this returns `{Self}`",
    label = "the cache cannot tell which value belongs to which id",
    note = "return a `HashMap<Id, T>` or a `BTreeMap<Id, T>`, or a `Result` of one"
)]
pub trait Pairs<K, V>: IntoIterator<Item = (K, V)> + FromIterator<(K, V)> {}

#[diagnostic::do_not_recommend]
impl<K, V, M> Pairs<K, V> for M where
    M: IntoIterator<Item = (K, V)> + FromIterator<(K, V)> + for<'a> Index<&'a K>
{
}

/// `M` is the map that the function returns in `R`.
pub struct Batch<R, M, K, V> {
    outcome: Outcome<R, M>,
    collect: fn(&mut dyn Iterator<Item = (K, V)>) -> M,
    spread: fn(M) -> Vec<(K, V)>,
    overloaded: Option<fn() -> R>,
    /// How one element's value is returned.
    pub element: Shape<Option<V>, V>,
    /// Each distinct id, with its place in `values`.
    places: HashMap<K, usize, foldhash::fast::RandomState>,
    values: Vec<(K, Option<V>)>,
    /// The places that have missed L1, in the order of the call's keys.
    missed: Vec<usize>,
    /// Those of them that the loader must fill.
    missing: Vec<usize>,
    permit: Option<Box<dyn Permit>>,
    /// For a key whose part `with` computes from the id.
    by_key: Option<ByKey<K>>,
    /// Further ids that have the key of the one in this place.
    aliases: Vec<(K, usize)>,
    /// Rows under ids that nobody asked for.
    unmatched: Vec<(K, V)>,
}

struct ByKey<K> {
    function: &'static Instantiation,
    key_of: fn(&Instantiation, &K) -> Option<Packed>,
    places: HashMap<Packed, usize, foldhash::fast::RandomState>,
}

impl<R, M, K: Clone + Eq + Hash, V: Cacheable> Batch<R, M, K, V> {
    pub fn new(outcome: Outcome<R, M>) -> Self
    where
        M: Pairs<K, V>,
    {
        Self {
            outcome,
            collect: |pairs| pairs.collect(),
            spread: |pairs| pairs.into_iter().collect(),
            overloaded: None,
            element: Shape::new(Some, Ok, Some(|| None)),
            places: HashMap::default(),
            values: Vec::new(),
            missing: Vec::new(),
            missed: Vec::new(),
            permit: None,
            by_key: None,
            aliases: Vec::new(),
            unmatched: Vec::new(),
        }
    }

    pub fn match_by(
        &mut self,
        function: &'static Instantiation,
        key_of: fn(&Instantiation, &K) -> Option<Packed>,
    ) {
        self.by_key = Some(ByKey { function, key_of, places: HashMap::default() });
    }

    pub fn sheds(&mut self)
    where
        R: Fallible<Error: Sheddable>,
    {
        self.overloaded = Some(|| R::fail(Sheddable::overloaded()));
    }

    /// Looks `id` up in L1. True if it is new to this batch and has missed.
    pub fn misses(
        &mut self,
        id: &K,
        cache: Option<&Cache>,
        function: &Instantiation,
        options: Option<&Options>,
        parts: &impl Parts,
        when: bool,
    ) -> bool {
        let place = self.values.len();
        let Entry::Vacant(vacant) = self.places.entry(id.clone()) else { return false };
        let mut first = place;
        if let Some(ByKey { function, key_of, places }) = &mut self.by_key
            && let Some(key) = key_of(function, id)
        {
            first = *places.entry(key).or_insert(place);
        }
        vacant.insert(first);
        if first != place {
            self.aliases.push((id.clone(), first));
            return false;
        }
        let found = if when { hit(cache, function, options, parts, self.element) } else { None };
        let has_missed = found.is_none();
        if has_missed {
            self.missed.push(place);
        }
        self.values.push((id.clone(), found.flatten()));
        has_missed
    }

    /// Gives the function's result if the loader need not run.
    pub async fn acquire(&mut self, call: Option<Call>) -> Option<R> {
        self.missing = self.missed.clone();
        if let Some(step) = call.and_then(|call| call.begin(&self.element, true)) {
            match step.await {
                Acquired::Values(values, _) => return Some(self.result(values)),
                Acquired::Refused => return self.overloaded.map(|error| error()),
                Acquired::Permit(permit) => {
                    self.missing =
                        permit.miss().unanswered().into_iter().map(|at| self.missed[at]).collect();
                    self.permit = Some(permit);
                }
            }
        }
        self.missing.is_empty().then(|| self.result(PerKey::new()))
    }

    /// The ids that the loader gets.
    pub fn missing<C: FromIterator<K>>(&self) -> C {
        self.missing.iter().map(|place| self.values[*place].0.clone()).collect()
    }

    pub async fn load(mut self, loader: impl Future<Output = R>) -> R {
        let mut loader = pin!(loader);
        let result = poll_fn(|cx| poll_loader(&mut self.permit, cx, loader.as_mut())).await;
        match (self.outcome.split)(result) {
            Ok(rows) => self.take(rows),
            Err(error) => {
                if let Some(permit) = &mut self.permit {
                    permit.fail();
                }
                return error;
            }
        }
        let Some(permit) = self.permit.take() else { return self.result(PerKey::new()) };
        let values: Vec<_> =
            self.missing.iter().map(|place| self.values[*place].1.take()).collect();
        let unanswered = permit.miss().unanswered();
        let names = unanswered.iter().map(|at| &permit.miss().flights.key(*at).name);
        let doubtful = doubtful_absences(names, &values, !self.unmatched.is_empty());
        let loaded = values.into_iter().zip(doubtful).map(|(value, is_doubtful)| {
            let Loaded { value, expiry } = self.element.loaded(value);
            Loaded { value, expiry: if is_doubtful { Expiry::DontStore } else { expiry } }
        });
        let filling = permit.fill(loaded.collect());
        match filling.await {
            Acquired::Values(values, _) => self.result(values),
            _ => self.result(PerKey::new()),
        }
    }

    /// A row that the loader was not asked for is dropped, as it would be absent from a hit. But
    /// if an id has no row, this may be its row under the database's own spelling.
    fn take(&mut self, rows: M) {
        let asked = |place: Option<&usize>| {
            place.copied().filter(|place| self.missing.binary_search(place).is_ok())
        };
        for (id, value) in (self.spread)(rows) {
            let by_key = || {
                self.by_key.as_ref().and_then(|by| by.places.get(&(by.key_of)(by.function, &id)?))
            };
            match asked(self.places.get(&id).or_else(by_key)) {
                Some(place) => self.values[place].1 = Some(value),
                None => self.unmatched.push((id, value)),
            }
        }
        if self.missing.iter().all(|place| self.values[*place].1.is_some()) {
            self.unmatched.clear();
        }
    }

    /// Takes the values of the places that have missed L1.
    fn result(&mut self, values: PerKey<crate::codec::Value>) -> R {
        for (place, value) in self.missed.iter().zip(values) {
            self.values[*place].1 = downcast_value(value).and_then(Result::ok);
        }
        let alias = |(id, place): (K, usize)| Some((id, self.values[place].1.clone()?));
        let aliases: Vec<(K, V)> = self.aliases.drain(..).filter_map(alias).collect();
        let found = self.values.drain(..).filter_map(|(id, value)| Some((id, value?)));
        (self.outcome.wrap)((self.collect)(
            &mut found.chain(aliases).chain(self.unmatched.drain(..)),
        ))
    }
}

/// For each key that was loaded, whether it lacks a row only because the database may have
/// spelled its id differently. A database can ignore case, accents and trailing spaces, and
/// gives one row for two such ids.
fn doubtful_absences<'a, V>(
    keys: impl Iterator<Item = &'a Name> + Clone,
    values: &[Option<V>],
    has_unmatched_rows: bool,
) -> Vec<bool> {
    if values.iter().all(Option::is_some) {
        return vec![false; values.len()];
    }
    let fold = |key: &Name| -> String {
        let text = percent_decode_str(key).decode_utf8_lossy();
        text.nfd()
            .filter(|c| !c.is_whitespace() && !is_combining_mark(*c))
            .flat_map(char::to_lowercase)
            .collect()
    };
    let pairs = keys.zip(values);
    let found: HashSet<String> =
        pairs.clone().filter(|(_, value)| value.is_some()).map(|(key, _)| fold(key)).collect();
    pairs
        .map(|(key, value)| value.is_none() && (has_unmatched_rows || found.contains(&fold(key))))
        .collect()
}
