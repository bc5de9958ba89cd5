//! The loader's run, and the handover between the miss path and the typed code that owns the loader.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tracing::Span;

use super::context::Observed;
use super::{LoadContext, Loaded, Miss, Reload};
use crate::codec::Value;
use crate::key::PerKey;
use crate::l1::{Flights, Outcome};
use crate::limits::HeldSlot;

pub(crate) enum Acquired {
    /// A value for each key. If it was stale, the reload that should follow.
    Values(PerKey<Value>, Option<Box<Reload>>),
    Permit(Box<dyn Permit>),
    /// The call has queued for `shed_after`.
    Refused,
}

/// A part of the miss path that runs before the loader, or after it.
pub(crate) struct Step {
    future: BoxFuture<'static, Acquired>,
    flights: Arc<Flights>,
    span: Span,
}

impl Step {
    pub fn new<F>(miss: Box<Miss>, work: impl FnOnce(Box<Miss>) -> F) -> Self
    where
        F: Future<Output = Acquired> + Send + 'static,
    {
        Self { flights: miss.flights.clone(), span: miss.span.clone(), future: work(miss).boxed() }
    }
}

impl Future for Step {
    type Output = Acquired;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Acquired> {
        let Self { future, flights, span } = self.get_mut();
        flights.liveness.poll(cx, |cx| span.in_scope(|| future.poll_unpin(cx)))
    }
}

/// Permission to run the loader. If it is dropped, another caller takes over.
pub(crate) trait Permit: Send {
    fn miss(&self) -> &Miss;

    /// Takes a value for each unanswered key, in order, and ends with those of all keys.
    fn fill(self: Box<Self>, loaded: PerKey<Loaded>) -> Step;

    /// For a loader that has returned an error. The next callers try once this is dropped.
    fn fail(&mut self);

    /// After a failure, ends with the value that `stale_if_error` allows, if there is one.
    fn stale_value(self: Box<Self>) -> Step;
}

impl Permit for Miss {
    fn miss(&self) -> &Miss {
        self
    }

    fn fill(self: Box<Self>, loaded: PerKey<Loaded>) -> Step {
        Step::new(self, |miss| miss.keep_and_store(loaded))
    }

    fn fail(&mut self) {
        self.function.counters.load_errors.add(1);
        self.end_loader();
        self.end_without_value(Outcome::Failed);
    }

    fn stale_value(self: Box<Self>) -> Step {
        Step::new(self, async |mut miss| {
            if miss.read_stale().await { miss.into_acquired() } else { Acquired::Refused }
        })
    }
}

pub(super) struct Run {
    context: Arc<LoadContext>,
    _slot: Option<HeldSlot>,
}

impl Miss {
    pub fn into_acquired(mut self: Box<Self>) -> Acquired {
        if self.run.is_some() {
            return Acquired::Permit(self);
        }
        Acquired::Values(self.take_values(), self.reload.take())
    }

    /// For a call that neither reads nor fills the cache. The load limits still hold.
    pub fn acquire_uncached(self: Box<Self>) -> Step {
        self.nesting.limit(self.now);
        Step::new(self, async |mut miss| match miss.admit().await {
            Ok(()) => miss.into_acquired(),
            Err(_) => Acquired::Refused,
        })
    }

    pub(super) fn start_loader(&mut self, slot: Option<HeldSlot>) {
        *self.flights.deadline.lock() = self.now + self.request.options.max_wait;
        self.function.counters.loads.add(1);
        self.run = Some(Run { context: LoadContext::of(self), _slot: slot });
    }

    /// The load that its loader is, while that runs.
    pub fn context(&self) -> Option<&Arc<LoadContext>> {
        self.run.as_ref().map(|run| &run.context)
    }

    /// Polls the loader inside its load's context and span.
    pub fn poll_loader(
        &self,
        cx: &mut Context<'_>,
        poll: &mut dyn FnMut(&mut Context<'_>) -> Poll<()>,
    ) {
        let _ = self.flights.liveness.poll(cx, |cx| match self.context() {
            Some(context) => self.span.in_scope(|| context.enter(|| poll(cx))),
            None => poll(cx),
        });
    }

    pub(super) fn end_loader(&mut self) -> Observed {
        self.now = Instant::now();
        let observed = self.run.take().and_then(|run| run.context.end()).unwrap_or_default();
        if let Some(started) = observed.started {
            self.function.counters.load_latency.record(self.now - started);
        }
        observed
    }

    /// For a loader that was cancelled, or has panicked.
    pub(super) fn drop_loader(&mut self) {
        if std::thread::panicking() {
            self.fail();
        } else if let Some(run) = self.run.take() {
            run.context.end();
        }
    }

    pub(super) fn end_without_value(&mut self, outcome: Outcome) {
        self.outcome = outcome;
        self.nesting.limit(self.now);
        if self.is_reload {
            self.let_leases_run_out();
        }
    }
}
