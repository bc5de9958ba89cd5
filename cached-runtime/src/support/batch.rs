//! A call with `each`: one entry for each id, and one run of the loader for those still missing.

use std::collections::HashMap;
use std::future::poll_fn;
use std::hash::Hash;
use std::ops::Index;
use std::pin::pin;
use std::task::Poll;

use tracing::Instrument;

use super::load::run_loader;
use super::probe::{Probe, Returns};
use super::{Call, Fallible, Outcome, Shape, Sheddable, hit};
use crate::cache::Cache;
use crate::entry::{Cacheable, Nothing};
use crate::family::Site;
use crate::key::Parts;
use crate::read::Read;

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
    /// The places that have no answer yet, in the order of the read's keys.
    missing: Vec<usize>,
    read: Option<Box<Read>>,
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
            element: Returns::__shape(&&Probe::<Option<V>>::NEW),
            places: HashMap::default(),
            values: Vec::new(),
            missing: Vec::new(),
            read: None,
        }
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
        site: &Site,
        parts: &impl Parts,
        when: bool,
    ) -> bool {
        let place = self.values.len();
        if *self.places.entry(id.clone()).or_insert(place) != place {
            return false;
        }
        let found = when.then(|| hit(cache, site, parts, self.element)).flatten();
        let has_missed = found.is_none();
        self.missing.extend(has_missed.then_some(place));
        self.values.push((id.clone(), found.flatten()));
        has_missed
    }

    /// Gives the function's result if the loader need not run.
    pub async fn acquire(&mut self, call: Option<Call>) -> Option<R> {
        self.read = call.and_then(|call| call.read);
        if let Some(read) = &mut self.read {
            read.returns::<V>(true);
            let span = read.span.clone();
            read.acquire().instrument(span).await;
            if let Some(overloaded) = self.overloaded.filter(|_| read.is_shed()) {
                return Some(overloaded());
            }
        }
        self.take_answers();
        self.missing.is_empty().then(|| self.result())
    }

    /// The ids that the loader gets.
    pub fn missing<C: FromIterator<K>>(&self) -> C {
        self.missing.iter().map(|place| self.values[*place].0.clone()).collect()
    }

    pub async fn load(mut self, loader: impl Future<Output = R>) -> R {
        let mut loader = pin!(loader);
        let loading = poll_fn(|cx| {
            let mut result = Poll::Pending;
            run_loader(&mut self.read, &mut || result = loader.as_mut().poll(cx));
            result
        });
        match (self.outcome.split)(loading.await) {
            Ok(rows) => self.take(rows),
            Err(error) => {
                self.read.iter_mut().for_each(|read| read.fail());
                return error;
            }
        }
        if let Some(read) = &mut self.read {
            let loaded =
                self.missing.iter().map(|place| self.element.loaded(self.values[*place].1.take()));
            let (loaded, span) = (loaded.collect(), read.span.clone());
            read.fill(loaded).instrument(span).await;
        }
        self.take_answers();
        self.result()
    }

    /// Moves the answers out of the read, which is left with the keys that are still missing.
    fn take_answers(&mut self) {
        let Some(read) = &mut self.read else { return };
        let mut answers = read.take_answers().into_iter();
        self.missing.retain(|place| {
            let Some(answer) = answers.next().flatten() else { return true };
            self.values[*place].1 = Nothing::unless(answer).and_then(Result::ok);
            false
        });
    }

    /// Rows that nobody asked for are dropped, as they would be absent from a hit.
    fn take(&mut self, rows: M) {
        for (id, value) in (self.spread)(rows) {
            if let Some(place) = self.places.get(&id) {
                self.values[*place].1 = Some(value);
            }
        }
    }

    fn result(&mut self) -> R {
        let mut found = self.values.drain(..).filter_map(|(id, value)| Some((id, value?)));
        (self.outcome.wrap)((self.collect)(&mut found))
    }
}
