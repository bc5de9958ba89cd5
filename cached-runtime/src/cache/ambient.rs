//! The cache that functions use when they name none.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, OnceLock};

use super::Cache;

static INSTALLED: OnceLock<Cache> = OnceLock::new();

/// Spares a program that has no scopes the look at the task-local, on every hit.
static HAS_SCOPES: AtomicBool = AtomicBool::new(false);

tokio::task_local! {
    static SCOPED: Cache;
}

/// The error of a second [`Cache::install`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a cache is already installed in this process; use `cache.scope(…)` for another one")]
pub struct AlreadyInstalled;

impl Cache {
    /// Makes this the cache of every function in the process that names no other.
    ///
    /// # Errors
    /// If one is installed already. Tests use [`scope`](Self::scope) instead.
    pub fn install(&self) -> Result<(), AlreadyInstalled> {
        INSTALLED.set(self.clone()).map_err(|_| AlreadyInstalled)
    }

    /// Makes this the ambient cache while `future` runs. Tasks that it spawns do not inherit it.
    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        if !HAS_SCOPES.load(Ordering::Relaxed) {
            HAS_SCOPES.store(true, Ordering::Relaxed);
        }
        SCOPED.scope(self.clone(), future)
    }

    /// The ambient cache: that of the innermost [`scope`](Self::scope), or else the installed one.
    pub fn current() -> Option<Self> {
        with_ambient(None, |cache| Some(cache.clone()))
    }

    /// `named`, or else the ambient cache. With neither, it warns once.
    pub(crate) fn resolve<T>(named: Option<&Self>, using: impl Fn(&Self) -> T) -> Option<T> {
        static WARNING: Once = Once::new();
        let used = with_ambient(named, |cache| Some(using(cache)));
        if used.is_none() {
            WARNING.call_once(|| {
                tracing::warn!(
                    "no cache is installed, so cached functions just run; call `Cache::install`"
                )
            });
        }
        used
    }
}

#[inline(always)]
pub(crate) fn with_ambient<T>(
    named: Option<&Cache>,
    using: impl Fn(&Cache) -> Option<T>,
) -> Option<T> {
    #[inline(never)]
    fn with_scoped<T>(using: impl Fn(&Cache) -> Option<T>) -> Option<T> {
        SCOPED.try_with(&using).unwrap_or_else(|_| using(INSTALLED.get()?))
    }
    match named {
        None if HAS_SCOPES.load(Ordering::Relaxed) => with_scoped(using),
        _ => using(named.or_else(|| INSTALLED.get())?),
    }
}
