//! The same path with no macro.

use std::any::{TypeId, type_name};
use std::collections::BTreeMap;
use std::fmt::{self, Debug};
use std::sync::OnceLock;
use std::time::Duration;

use crate::cache::Cache;
use crate::call::{Caching, Call, Load, Shape, hit};
use crate::codec::{Cacheable, Codec, Limits, Storable, ValueType, summarize};
use crate::function::{Definition, Expiry, Instantiation, Options, POLICIES};
use crate::key::{BySerde, Key};

/// The options of [`Cache::get_or_load`], for values of type `T`. They mean what the options of
/// [`two_level_cached`](crate::two_level_cached) mean, and a TTL of zero is off.
#[must_use]
pub struct Policy<T> {
    function: &'static Instantiation,
    options: Options,
    expiry: Option<fn(&T) -> Expiry>,
    weight: Option<fn(&T) -> usize>,
}

impl<T: Cacheable + Storable + Debug> Policy<T> {
    /// `name` labels the entries in [`Cache::stats`], and only a policy of that name reads them.
    pub fn new(name: &'static str, l1_ttl: Duration, l2_ttl: Duration) -> Self {
        Self {
            function: function::<T>(name, 0),
            options: Options { l1_ttl, l2_ttl, ..Options::DEFAULT },
            expiry: None,
            weight: None,
        }
    }

    /// How long `None` or an empty collection is remembered. Without it, `None` is not stored.
    pub fn null_ttl(mut self, ttl: Duration) -> Self {
        self.options.null_ttl = ttl;
        self
    }

    /// Makes entries of other versions misses.
    pub fn version(self, version: u32) -> Self {
        Self { function: function::<T>(self.function.definition.template, version), ..self }
    }

    /// Lets each value choose how long it is kept.
    pub fn expiry(self, expiry: fn(&T) -> Expiry) -> Self {
        Self { expiry: Some(expiry), ..self }
    }

    /// Gives the bytes that a value takes in memory, in place of the estimate.
    pub fn weight(self, weight: fn(&T) -> usize) -> Self {
        Self { weight: Some(weight), ..self }
    }

    /// How long a caller waits on someone else's load.
    pub fn max_wait(mut self, wait: Duration) -> Self {
        self.options.max_wait = wait;
        self
    }

    /// How many loads may run at once on this instance.
    pub fn max_loads(mut self, loads: usize) -> Self {
        self.options.max_loads = loads;
        self
    }

    /// The L1 TTL of hot keys.
    pub fn hot_l1_ttl(mut self, ttl: Duration) -> Self {
        self.options.hot_l1_ttl = ttl;
        self
    }
}

impl<T> Clone for Policy<T> {
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl<T> Debug for Policy<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Policy")
            .field("name", &self.function.definition.template)
            .finish_non_exhaustive()
    }
}

/// One definition for each name, version and type, however often its policy is made.
fn function<T: 'static>(name: &'static str, version: u32) -> &'static Instantiation {
    let definition =
        *POLICIES.lock().entry((name, version, TypeId::of::<T>())).or_insert_with(|| {
            Box::leak(Box::new(Definition {
                template: name,
                pattern: name,
                names: &[],
                source_hash: 0,
                function: "get_or_load",
                file: file!(),
                line: line!(),
                shared: true,
                version,
                computed: [true; 3],
                options: Options::DEFAULT,
                instantiations: OnceLock::new(),
            }))
        });
    definition.function(type_name::<T>(), || [])
}

/// A generic function cannot ask the compiler what `T` is, but serde shows it.
fn serializes_as<T: Storable>(value: &T, model: &impl serde::Serialize) -> bool {
    // Anything longer is not one of the models.
    let limits = Limits { depth: 4, work: 4 };
    summarize(value, limits, None).map(|summary| summary.digest)
        == summarize(model, limits, None).map(|summary| summary.digest)
}

fn is_none<T: Storable>(value: &T) -> bool {
    serializes_as(value, &None::<()>)
}

fn is_none_or_empty<T: Storable>(value: &T) -> bool {
    is_none(value)
        || serializes_as(value, &Vec::<()>::new())
        || serializes_as(value, &BTreeMap::<(), ()>::new())
}

impl Cache {
    /// Returns the value under `key` from L1, L2 or `loader`, with every promise that the
    /// attribute makes. For keys or TTLs that no template can express.
    ///
    /// # Errors
    /// Only those of `loader`.
    pub async fn get_or_load<T, E, F>(
        &self,
        key: impl Into<Key>,
        policy: &Policy<T>,
        loader: impl FnOnce() -> F,
    ) -> Result<T, E>
    where
        T: Cacheable + Storable + Debug,
        F: Future<Output = Result<T, E>>,
    {
        let key = key.into();
        let mut shape = Shape::new(Ok, |result| result.map(Some).map_err(Err), None);
        if let Some(found) = hit(
            Some(self),
            policy.function,
            Some(&policy.options),
            &(BySerde(key.as_str()), ()),
            shape,
        ) {
            return found;
        }
        shape.expiry = policy.expiry;
        shape.weight = policy.weight;
        shape.is_empty =
            Some(if policy.options.null_ttl.is_zero() { is_none } else { is_none_or_empty });
        let value_type =
            ValueType::of::<T>().with_codec::<T>(Codec::automatic::<T>()).with_debug::<T>();
        let mut call = Call::new(
            Some(self),
            policy.function,
            Some(&policy.options),
            value_type,
            Caching::On,
            "",
        );
        call.add_rendered(key);
        Load::new(call, shape, (), async move { loader().await }).await
    }
}
