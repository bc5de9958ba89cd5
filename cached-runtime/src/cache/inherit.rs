//! Carries a task's cache, running load and write scope into another task.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use futures_util::future::Either;
use tokio::task::JoinHandle;

use super::{Cache, Deferred};
use crate::miss::LoadContext;

/// Like `tokio::spawn`, for a task that [inherits](inherit) the caller's context.
pub fn spawn<F: Future<Output: Send> + Send + 'static>(future: F) -> JoinHandle<F::Output> {
    tokio::spawn(inherit(future))
}

/// Wraps `future` so that it keeps the caller's context in any task, as in a `JoinSet`.
///
/// - It uses the cache of the caller's [`scope`](Cache::scope).
/// - While the caller's load runs, that load depends on what the future reads.
/// - While the caller's [`write_scope`](crate::write_scope) is open, the future is inside it.
pub fn inherit<F: Future>(future: F) -> impl Future<Output = F::Output> + use<F> {
    let load = LoadContext::current();
    let write_scope = Deferred::enclosing();
    let future = async move {
        let mut future = pin!(future);
        poll_fn(|cx| {
            let mut output = Poll::Pending;
            let mut poll = || output = future.as_mut().poll(cx);
            let mut in_write_scope = || match &write_scope {
                Some(scope) => scope.enter(&mut poll),
                None => poll(),
            };
            match &load {
                Some(load) => load.enter(in_write_scope),
                None => in_write_scope(),
            }
            output
        })
        .await
    };
    match Cache::scoped() {
        Some(cache) => Either::Left(cache.scope(future)),
        None => Either::Right(future),
    }
}
