//! A verified call looks for its values as usual, runs the loader for the hits too, fills the
//! misses, and compares the hits. The caller gets the loader's values.

use std::cell::Cell;
use std::sync::Arc;

use tokio::time::Instant;

use crate::cache::Cache;
use crate::codec::Value;
use crate::function::Instantiation;
use crate::instance::FunctionState;
use crate::key::PerKey;
use crate::l1::Answer;
use crate::miss::{Acquired, LoadContext, Loaded, Miss, Permit, Step};
use crate::verify::Difference;

/// Whether a call has been chosen to be verified. It draws only once, although it looks into both levels.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub(super) enum Draw {
    NotMade,
    Passed,
    Chosen,
}

thread_local! {
    /// The draw of the last look into L1, and the id of its function.
    static LAST_DRAW: Cell<Option<(u32, Draw)>> = const { Cell::new(None) };
}

impl Draw {
    fn new(share: f64) -> Self {
        if fastrand::f64() < share { Self::Chosen } else { Self::Passed }
    }

    pub fn add_last(&mut self, function: &Instantiation) {
        if let Some((id, draw)) = LAST_DRAW.take()
            && id == function.id
        {
            *self = draw.max(*self);
        }
    }
}

/// `None` if the function is never verified, not even inside a verified load.
fn share_of(function: &FunctionState) -> Option<f64> {
    match function.switches().and_then(|switches| switches.verify) {
        Some(0.0) => None,
        _ if function.instance.verifier.is_asserting() => Some(1.0),
        own => own.or(Some(function.instance.verifier.share())),
    }
}

/// Whether this look into L1 is to be a miss, so that the call is verified.
#[cold]
pub(super) fn draws(cache: &Cache, function: &Instantiation) -> bool {
    let draw = Draw::new(share_of(cache.state_of(function)).unwrap_or(0.0));
    LAST_DRAW.set(Some((function.id, draw)));
    draw == Draw::Chosen
}

pub(super) fn acquire(miss: Box<Miss>, draw: Draw) -> Step {
    let verifier = &miss.instance().verifier;
    let Some(share) = share_of(&miss.function) else { return miss.acquire() };
    let is_sample = (if draw == Draw::NotMade { Draw::new(share) } else { draw }) == Draw::Chosen
        || miss.enclosing().next().is_some_and(|load| verifier.is_verifying(id_of(load)));
    let second_loads = miss.flights.keys().filter(|key| verifier.wants_a_load(key)).count();
    if !is_sample && second_loads == 0 {
        return miss.acquire();
    }
    let invalidations = miss.instance().l1.lock().invalidations();
    Step::new(miss, async move |mut miss| {
        if miss.find().await.is_err() {
            return Acquired::Refused;
        }
        let must_load = !miss.is_answered() || miss.instance().verifier.is_asserting();
        let hits = Vec::from_iter(
            miss.answers.iter_mut().map(|answer| answer.take_if(|answer| answer.origin.is_some())),
        );
        if must_load {
            if miss.admit().await.is_err() {
                return Acquired::Refused;
            }
        } else if !miss.is_answered() && !miss.try_admit() {
            return answer_with(miss, hits);
        }
        let Some(context) = miss.context().cloned() else { return miss.into_acquired() };
        let load = VerifiedLoad::new(miss.function.clone(), context);
        Acquired::Permit(Box::new(Verified { miss, hits, is_sample, invalidations, load }))
    })
}

fn answer_with(mut miss: Box<Miss>, hits: Vec<Option<Answer>>) -> Acquired {
    for (answer, hit) in miss.answers.iter_mut().zip(hits) {
        *answer = answer.take().or(hit);
    }
    miss.into_acquired()
}

fn id_of(load: &Arc<LoadContext>) -> usize {
    Arc::as_ptr(load).addr()
}

/// While it lives, the verifier lists the load, so that the hits inside it are verified too.
struct VerifiedLoad {
    function: Arc<FunctionState>,
    context: Arc<LoadContext>,
}

impl VerifiedLoad {
    fn new(function: Arc<FunctionState>, context: Arc<LoadContext>) -> Self {
        function.instance.verifier.start_load(id_of(&context));
        Self { function, context }
    }
}

impl Drop for VerifiedLoad {
    fn drop(&mut self) {
        self.function.instance.verifier.end_load(id_of(&self.context));
    }
}

struct Verified {
    miss: Box<Miss>,
    /// One for each key.
    hits: Vec<Option<Answer>>,
    /// False if it only gives a suspect its second load. Such a batch must not raise further ones.
    is_sample: bool,
    /// How many invalidations this instance had seen before the hits.
    invalidations: u64,
    load: VerifiedLoad,
}

impl Verified {
    /// Whether the key's hit, if it has one, is like `fresh`. That is `None` if the loader has failed.
    fn compare(&self, at: usize, fresh: Option<&Value>) -> bool {
        let Miss { function, request, flights, .. } = &*self.miss;
        let verifier = &function.instance.verifier;
        let key = flights.key(at);
        let was_suspect = verifier.note_load(key, &request.value_type, fresh);
        let Some(cached) = &self.hits[at] else { return true };
        let Some(is_alike) = fresh
            .map_or(Some(false), |fresh| request.value_type.are_alike(&*cached.value, &**fresh))
        else {
            return false;
        };
        function.counters.verified_hits.add(1);
        if is_alike {
            return true;
        }
        self.miss.enclosing().for_each(|load| verifier.note_nested_difference(id_of(load)));
        if self.is_sample
            && !was_suspect
            && !verifier.has_nested_difference(id_of(&self.load.context))
        {
            verifier.suspect(Difference {
                function: function.definition,
                counters: &function.counters,
                value_type: &request.value_type,
                key,
                cached,
                fresh,
                invalidations: self.invalidations,
            });
            // So that the key's next call comes this way, for the second load.
            if !verifier.is_asserting() {
                function.instance.l1.lock().remove(key.packed.id);
            }
        }
        false
    }

    fn has_hits(&self) -> bool {
        self.hits.iter().any(Option::is_some)
    }
}

impl Permit for Verified {
    fn miss(&self) -> &Miss {
        &self.miss
    }

    fn fill(mut self: Box<Self>, loaded: PerKey<Loaded>) -> Step {
        if self.has_hits() && self.miss.may_replace_error(&loaded) {
            self.miss.fail();
            return self.stale_value();
        }
        let max_entry = self.miss.instance().l1.max_entry;
        for (at, Loaded { value, .. }) in self.miss.unanswered().into_iter().zip(&loaded) {
            let is_comparable = self.miss.request.value_type.examine(&**value, max_entry).is_ok();
            let is_alike = is_comparable && self.compare(at, Some(value));
            if self.hits[at].is_some() && !is_alike {
                // An enclosing load has recorded the hit, and gets something else.
                self.miss.limit_outer(Instant::now());
            }
        }
        self.miss.fill(loaded)
    }

    /// The error may say that the row has gone. `stale_if_error` asks for the hit all the same.
    fn fail(&mut self) {
        if self.miss.request.options.stale_if_error.is_zero()
            || self.miss.instance().verifier.is_asserting()
        {
            (0..self.hits.len()).for_each(|at| _ = self.compare(at, None));
        }
        self.miss.fail();
    }

    fn stale_value(self: Box<Self>) -> Step {
        if !self.has_hits() || self.miss.request.options.stale_if_error.is_zero() {
            return self.miss.stale_value();
        }
        let Self { miss, hits, .. } = *self;
        Step::new(miss, async |miss| answer_with(miss, hits))
    }
}
