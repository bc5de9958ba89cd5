//! The cache that functions use when they name none.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};
use tokio::runtime;

use super::{Cache, Handle};

static INSTALLED: OnceLock<Cache> = OnceLock::new();

/// Spares a program that has no scopes the look at the task-local, on every hit.
static HAS_SCOPES: AtomicBool = AtomicBool::new(false);

/// Set once a call outside any scope could be from a task that another cache's scope has
/// spawned. It may then be one tenant's, so it must not use the installed cache.
static IS_AMBIGUOUS: AtomicBool = AtomicBool::new(false);

static SCOPED_CACHES: Mutex<ScopedCaches> =
    Mutex::new(ScopedCaches { living: Vec::new(), ever: 0, allows_fallback: false });

/// A cache that is scoped on more runtimes than this counts as scoped on all.
const MAX_RUNTIMES: usize = 256;

tokio::task_local! {
    static SCOPED: Cache;
}

/// The caches that have had a scope.
struct ScopedCaches {
    living: Vec<Weak<Handle>>,
    ever: usize,
    allows_fallback: bool,
}

impl ScopedCaches {
    fn check_for_ambiguity(&self) {
        let Some(installed) = INSTALLED.get() else { return };
        let own = self.living.iter().filter(|cache| cache.as_ptr() == Arc::as_ptr(&installed.0));
        IS_AMBIGUOUS.store(self.ever > own.count() && !self.allows_fallback, Ordering::Release);
    }
}

/// The runtimes on which one cache has had a scope. `None` stands for any.
#[derive(Default)]
pub(super) struct ScopedOn(RwLock<Vec<Option<runtime::Id>>>);

impl ScopedOn {
    fn includes(&self, runtime: Option<runtime::Id>) -> bool {
        self.0.read().iter().any(|known| known.is_none() || *known == runtime)
    }
}

fn current_runtime() -> Option<runtime::Id> {
    runtime::Handle::try_current().ok().map(|runtime| runtime.id())
}

/// The error of a second [`Cache::install`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a cache is already installed in this process; use `cache.scope(…)` for another one")]
pub struct AlreadyInstalled;

impl Cache {
    /// Makes this the cache of every function in the process that names no other.
    ///
    /// Once another cache has had a [`scope`](Self::scope), a call outside any scope could come
    /// from a task that was spawned inside one. Such calls then run uncached, with one logged
    /// error. See [`install_as_fallback`](Self::install_as_fallback).
    ///
    /// # Errors
    /// If one is installed already. Tests use [`scope`](Self::scope) instead.
    pub fn install(&self) -> Result<(), AlreadyInstalled> {
        self.install_with(false)
    }

    /// Like [`install`](Self::install), but calls outside any scope always use this cache. Use
    /// it if all caches hold the same data, or if every task in a scope comes from
    /// [`spawn`](crate::spawn).
    ///
    /// # Errors
    /// If one is installed already.
    pub fn install_as_fallback(&self) -> Result<(), AlreadyInstalled> {
        self.install_with(true)
    }

    fn install_with(&self, allows_fallback: bool) -> Result<(), AlreadyInstalled> {
        let mut scoped = SCOPED_CACHES.lock();
        INSTALLED.set(self.clone()).map_err(|_| AlreadyInstalled)?;
        scoped.allows_fallback = allows_fallback;
        scoped.check_for_ambiguity();
        Ok(())
    }

    /// Makes this the ambient cache while `future` runs. A task inherits it only through
    /// [`spawn`](crate::spawn) or [`inherit`](crate::inherit).
    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        let runtime = current_runtime();
        if !self.0.scoped_on.includes(runtime) {
            self.note_scope(runtime);
        }
        SCOPED.scope(self.clone(), future)
    }

    #[cold]
    fn note_scope(&self, runtime: Option<runtime::Id>) {
        let mut scoped = SCOPED_CACHES.lock();
        let mut runtimes = self.0.scoped_on.0.write();
        if runtimes.is_empty() {
            scoped.living.retain(|cache| cache.strong_count() > 0);
            scoped.living.push(Arc::downgrade(&self.0));
            scoped.ever += 1;
            scoped.check_for_ambiguity();
            HAS_SCOPES.store(true, Ordering::Release);
        }
        let has_room = runtimes.len() < MAX_RUNTIMES;
        runtimes.push(if has_room { runtime } else { None });
    }

    /// The ambient cache: that of the innermost [`scope`](Self::scope), or else the installed one.
    pub fn current() -> Option<Self> {
        with_ambient(None, |cache| Some(cache.clone()))
    }

    /// The cache of the innermost scope.
    pub(crate) fn scoped() -> Option<Self> {
        SCOPED.try_get().ok()
    }

    /// `named`, or else the ambient cache. With neither, it logs why, once.
    pub(crate) fn resolve<T>(named: Option<&Self>, using: impl Fn(&Self) -> T) -> Option<T> {
        static NONE_INSTALLED: Once = Once::new();
        static AMBIGUOUS: Once = Once::new();
        let used = with_ambient(named, |cache| Some(using(cache)));
        match (&used, INSTALLED.get()) {
            (Some(_), _) => {}
            (None, None) => NONE_INSTALLED.call_once(|| {
                tracing::warn!(
                    "no cache is installed, so cached functions just run; call `Cache::install`"
                );
            }),
            (None, Some(_)) => AMBIGUOUS.call_once(|| {
                tracing::error!(
                    "calls outside any `scope` are not cached, because another cache has a scope \
                     and they may belong to it; start tasks with `cached_runtime::spawn`, and \
                     then use `install_as_fallback` in place of `install`"
                );
            }),
        }
        used
    }

    /// The caches that a writer must invalidate. One that has no cache may have been spawned
    /// from any scope, so it invalidates all that it could belong to.
    pub(crate) fn for_writer(named: Option<&Self>) -> Vec<Self> {
        if let Some(cache) = Self::resolve(named, Self::clone) {
            return vec![cache];
        }
        let installed = INSTALLED.get();
        let runtime = current_runtime();
        let living: Vec<_> = SCOPED_CACHES.lock().living.iter().filter_map(Weak::upgrade).collect();
        // Tests install no cache and have a runtime each. They must not disturb one another.
        let could_be_its =
            |cache: &Self| installed.is_some() || cache.0.scoped_on.includes(runtime);
        living.into_iter().map(Self).filter(could_be_its).chain(installed.cloned()).collect()
    }
}

#[inline(always)]
pub(crate) fn with_ambient<T>(
    named: Option<&Cache>,
    using: impl Fn(&Cache) -> Option<T>,
) -> Option<T> {
    #[inline(never)]
    fn with_scoped<T>(using: impl Fn(&Cache) -> Option<T>) -> Option<T> {
        let installed = || INSTALLED.get().filter(|_| !IS_AMBIGUOUS.load(Ordering::Acquire));
        SCOPED.try_with(&using).unwrap_or_else(|_| using(installed()?))
    }
    match named {
        None if HAS_SCOPES.load(Ordering::Relaxed) => with_scoped(using),
        _ => using(named.or_else(|| INSTALLED.get())?),
    }
}
