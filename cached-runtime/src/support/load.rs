//! The future of a call that has missed L1: acquire, run the loader in the caller's task, fill.
//!
//! It is written by hand so that the loader is `dyn` only while it is polled. That keeps the
//! loader's own `Send`-ness, and leaves each function almost no code to compile.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use tracing::Instrument;

use super::shape::nothing;
use super::{Call, Fallible, Shape};
use crate::cache::Cache;
use crate::entry::{Cacheable, Nothing};
use crate::read::{Loaded, Read};

/// What a function does about its `not_found` error. `()` if it has none, so that only
/// functions with one hold an error across an await.
pub trait Absence<R> {
    const EXISTS: bool;
    /// Keeps `result` if it is that error.
    fn keep(&mut self, result: R) -> Option<R>;
    fn take(&mut self) -> Option<R>;
}

impl<R> Absence<R> for () {
    const EXISTS: bool = false;

    fn keep(&mut self, result: R) -> Option<R> {
        Some(result)
    }

    fn take(&mut self) -> Option<R> {
        None
    }
}

pub struct Missing<R: Fallible> {
    is_missing: fn(&R::Error) -> bool,
    /// Made beforehand, since its constructor may use arguments that the loader consumes.
    error: Option<R>,
}

impl<R: Fallible> Missing<R> {
    pub fn new<V>(_: Shape<R, V>, is_missing: fn(&R::Error) -> bool, error: R::Error) -> Self {
        Self { is_missing, error: Some(R::fail(error)) }
    }
}

impl<R: Fallible> Absence<R> for Missing<R> {
    const EXISTS: bool = true;

    fn keep(&mut self, result: R) -> Option<R> {
        if !result.error().is_some_and(self.is_missing) {
            return Some(result);
        }
        self.error = Some(result);
        None
    }

    fn take(&mut self) -> Option<R> {
        self.error.take()
    }
}

enum Stage {
    /// Acquiring, or filling. After either, the read may have the answer.
    Reading(BoxFuture<'static, Box<Read>>),
    Loading(Option<Box<Read>>),
    /// The read stays for a stale answer to be looked for, or reloaded.
    Done(Option<Box<Read>>),
}

struct Shell<R, V, A> {
    stage: Stage,
    shape: Shape<R, V>,
    absence: A,
}

pub struct Load<F, R, V, A> {
    loader: Pin<Box<F>>,
    shell: Shell<R, V, A>,
}

impl<F, R, V, A> Unpin for Load<F, R, V, A> {}

impl<F: Future<Output = R>, R, V: Cacheable, A: Absence<R>> Load<F, R, V, A> {
    pub fn new(call: Box<Call>, shape: Shape<R, V>, absence: A, loader: F) -> Self {
        Self { shell: Shell::new(call, shape, absence), loader: Box::pin(loader) }
    }

    /// Like awaiting it, but with a stale value in place of an error, if there is one.
    pub async fn or_stale(&mut self) -> R {
        let result = (&mut *self).await;
        let Stage::Done(Some(read)) = &mut self.shell.stage else { return result };
        if read.has_failed() {
            read.fall_back().await;
        }
        let stale = read.wanted[0].value.take().and_then(Nothing::unless);
        stale.and_then(|value| self.shell.shape.answer(value, || None)).unwrap_or(result)
    }

    /// If the answer was stale, runs the loader in a task of its own.
    pub fn revalidate(mut self)
    where
        Self: Send + 'static,
    {
        let Stage::Done(read) = &mut self.shell.stage else { return };
        let Some((mut read, turn)) = read.take().and_then(Read::into_reload) else { return };
        let patience = read.reload_patience();
        let reload = async move {
            read.acquire().await;
            if read.must_load() {
                self.shell.stage = Stage::Loading(Some(read));
                let _ = tokio::time::timeout(patience, self).await;
            }
            drop(turn);
        };
        match Cache::current() {
            Some(ambient) => tokio::spawn(ambient.scope(reload)),
            None => tokio::spawn(reload),
        };
    }
}

impl<F: Future<Output = R>, R, V: Cacheable, A: Absence<R>> Future for Load<F, R, V, A> {
    type Output = R;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<R> {
        let Self { loader, shell } = self.get_mut();
        shell.poll(cx, loader.as_mut())
    }
}

impl<R, V: Cacheable, A: Absence<R>> Shell<R, V, A> {
    fn new(call: Box<Call>, shape: Shape<R, V>, absence: A) -> Self {
        let stage = call.begin().map_or(Stage::Loading(None), |mut read| {
            read.returns::<V>(A::EXISTS || shape.none.is_some());
            acquiring(read)
        });
        Self { stage, shape, absence }
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        mut loader: Pin<&mut (dyn Future<Output = R> + '_)>,
    ) -> Poll<R> {
        loop {
            let result = match &mut self.stage {
                Stage::Reading(reading) => {
                    let read = ready!(reading.as_mut().poll(cx));
                    self.answer(read)
                }
                Stage::Loading(read) => {
                    let mut result = Poll::Pending;
                    run_loader(read, &mut || result = loader.as_mut().poll(cx));
                    let (result, read) = (ready!(result), read.take());
                    self.loaded(result, read)
                }
                Stage::Done(_) => panic!("a cached call was polled after it had finished"),
            };
            if let Some(result) = result {
                return Poll::Ready(result);
            }
        }
    }

    fn answer(&mut self, mut read: Box<Read>) -> Option<R> {
        let result = match read.wanted[0].value.take().and_then(Nothing::unless) {
            Some(value) => self.shape.answer(value, || self.absence.take()),
            None => self.shape.overloaded.filter(|_| read.is_shed()).map(|overloaded| overloaded()),
        };
        self.stage =
            if result.is_some() { Stage::Done(Some(read)) } else { Stage::Loading(Some(read)) };
        result
    }

    fn loaded(&mut self, result: R, read: Option<Box<Read>>) -> Option<R> {
        self.stage = Stage::Done(None);
        let Some(mut read) = read else { return Some(result) };
        let loaded = match (self.shape.split)(result).map_err(|error| self.absence.keep(error)) {
            Ok(value) => self.shape.loaded(value),
            Err(None) => nothing(Nothing::NotFound),
            Err(error) => {
                read.fail();
                self.stage = Stage::Done(Some(read));
                return error;
            }
        };
        self.stage = filling(read, loaded);
        None
    }
}

fn acquiring(mut read: Box<Read>) -> Stage {
    let span = read.span.clone();
    let acquiring = async move {
        read.acquire().await;
        read
    };
    Stage::Reading(Box::pin(acquiring.instrument(span)))
}

fn filling(mut read: Box<Read>, loaded: Loaded) -> Stage {
    let span = read.span.clone();
    let filling = async move {
        read.fill([loaded].into()).await;
        read
    };
    Stage::Reading(Box::pin(filling.instrument(span)))
}

/// Polls the loader within its load's frame and span.
pub(super) fn run_loader(slot: &mut Option<Box<Read>>, poll: &mut dyn FnMut()) {
    // On the stack meanwhile, so that a panic drops it as a failure even if it is caught.
    let read = slot.take();
    match read.as_ref().and_then(|read| Some((read.frame.clone()?, &read.span))) {
        Some((frame, span)) => span.in_scope(|| frame.run(poll)),
        None => poll(),
    }
    *slot = read;
}
