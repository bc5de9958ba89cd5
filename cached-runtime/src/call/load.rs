//! The future of a call that has missed L1: acquire, run the loader in the caller's task, fill.
//!
//! It is written by hand so that the loader is `dyn` only while it is polled. That keeps the
//! loader's own `Send`-ness, and leaves each function almost no code to compile.

use std::mem::replace;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;

use super::shape::nothing;
use super::{Call, Fallible, Shape};
use crate::cache::Cache;
use crate::codec::{Cacheable, Nothing, Value, downcast_value};
use crate::miss::{Acquired, Loaded, Permit, Reload, Step};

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
    /// Acquiring, or filling.
    Waiting(Step),
    Loading(Option<Box<dyn Permit>>),
    /// `or_stale` goes on from here.
    Failed(Box<dyn Permit>),
    /// `revalidate` goes on from here.
    Done(Option<Box<Reload>>),
}

/// All of a [`Load`] but its loader.
struct Driver<R, V, A> {
    stage: Stage,
    shape: Shape<R, V>,
    absence: A,
    /// These need `V: Cacheable`. With that bound in one place, a type without it gives one error.
    downcast: fn(Value) -> Option<Result<V, Nothing>>,
    erase: fn(&Shape<R, V>, Option<V>) -> Loaded,
}

pub struct Load<F, R, V, A> {
    loader: Pin<Box<F>>,
    driver: Driver<R, V, A>,
}

impl<F, R, V, A> Unpin for Load<F, R, V, A> {}

impl<F: Future<Output = R>, R, V, A: Absence<R>> Load<F, R, V, A> {
    pub fn new(call: Call, shape: Shape<R, V>, absence: A, loader: F) -> Self
    where
        V: Cacheable,
    {
        let stage = call
            .begin(&shape, A::EXISTS || shape.none.is_some())
            .map_or(Stage::Loading(None), Stage::Waiting);
        let driver =
            Driver { stage, shape, absence, downcast: downcast_value, erase: Shape::loaded };
        Self { driver, loader: Box::pin(loader) }
    }

    /// Like awaiting it, but with a stale value in place of an error, if there is one.
    pub async fn or_stale(&mut self) -> R {
        let result = (&mut *self).await;
        let Some(permit) = self.driver.take_failure() else { return result };
        let Acquired::Values(mut values, _) = permit.stale_value().await else { return result };
        values.pop().and_then(|value| self.driver.answer(value)).unwrap_or(result)
    }

    /// If the answer was stale, runs the loader in a task of its own.
    pub fn revalidate(mut self)
    where
        Self: Send + 'static,
    {
        let Stage::Done(Some(reload)) = replace(&mut self.driver.stage, Stage::Loading(None))
        else {
            return;
        };
        let reload = reload.run(async move |permit| {
            self.driver.stage = Stage::Loading(Some(permit));
            self.await;
        });
        match Cache::scoped() {
            Some(ambient) => tokio::spawn(ambient.scope(reload)),
            None => tokio::spawn(reload),
        };
    }
}

impl<F: Future<Output = R>, R, V, A: Absence<R>> Future for Load<F, R, V, A> {
    type Output = R;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<R> {
        let Self { loader, driver } = self.get_mut();
        driver.poll(cx, loader.as_mut())
    }
}

impl<R, V, A: Absence<R>> Driver<R, V, A> {
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        mut loader: Pin<&mut (dyn Future<Output = R> + '_)>,
    ) -> Poll<R> {
        loop {
            let result = match &mut self.stage {
                Stage::Waiting(step) => {
                    let acquired = ready!(step.poll_unpin(cx));
                    self.acquired(acquired)
                }
                Stage::Loading(permit) => {
                    let result = ready!(poll_loader(permit, cx, loader.as_mut()));
                    let permit = permit.take();
                    self.loaded(result, permit)
                }
                // The cache had an answer that this function has no way to return.
                Stage::Failed(_) | Stage::Done(_) => {
                    self.stage = Stage::Loading(None);
                    None
                }
            };
            if let Some(result) = result {
                return Poll::Ready(result);
            }
        }
    }

    fn acquired(&mut self, acquired: Acquired) -> Option<R> {
        match acquired {
            Acquired::Permit(permit) => {
                self.stage = Stage::Loading(Some(permit));
                None
            }
            Acquired::Values(mut values, reload) => {
                self.stage = Stage::Done(reload);
                self.answer(values.pop()?)
            }
            Acquired::Refused => {
                self.stage = Stage::Done(None);
                self.shape.overloaded.map(|error| error())
            }
        }
    }

    fn answer(&mut self, value: Value) -> Option<R> {
        self.shape.answer((self.downcast)(value)?, || self.absence.take())
    }

    fn loaded(&mut self, result: R, permit: Option<Box<dyn Permit>>) -> Option<R> {
        let Some(mut permit) = permit else { return Some(result) };
        let loaded = match (self.shape.split)(result).map_err(|error| self.absence.keep(error)) {
            Ok(value) => (self.erase)(&self.shape, value),
            Err(None) => nothing(Nothing::NotFound),
            Err(error) => {
                permit.fail();
                self.stage = Stage::Failed(permit);
                return error;
            }
        };
        self.stage = Stage::Waiting(permit.fill([loaded].into()));
        None
    }

    fn take_failure(&mut self) -> Option<Box<dyn Permit>> {
        match replace(&mut self.stage, Stage::Done(None)) {
            Stage::Failed(permit) => Some(permit),
            other => {
                self.stage = other;
                None
            }
        }
    }
}

/// Polls the loader under its permit.
pub(super) fn poll_loader<R>(
    slot: &mut Option<Box<dyn Permit>>,
    cx: &mut Context<'_>,
    mut loader: Pin<&mut (dyn Future<Output = R> + '_)>,
) -> Poll<R> {
    // It is on the stack meanwhile, so that a panic drops it as a failure even if it is caught.
    let Some(permit) = slot.take() else { return loader.poll(cx) };
    let mut result = Poll::Pending;
    permit.miss().poll_loader(cx, &mut |cx| {
        loader.as_mut().poll(cx).map(|value| result = Poll::Ready(value))
    });
    *slot = Some(permit);
    result
}
