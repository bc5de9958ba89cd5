//! What a follower does in the background.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::engine::{Depth, Engine};
use crate::dialect::Dialect;
use crate::error::Error;
use crate::{install, log};

/// One follower of a mapping holds a lease, and polls at the full rate. The others poll this often.
const SLOW_POLL: Duration = Duration::from_millis(500);
const LEASE: Duration = Duration::from_secs(2);
const UPKEEP_EVERY: Duration = Duration::from_secs(10);

pub(super) fn spawn(engine: &Arc<Engine>) -> JoinSet<()> {
    let engine = engine.clone();
    JoinSet::from_iter([async move {
        let has_lease = AtomicBool::new(true);
        tokio::join!(
            poll(&engine, &has_lease),
            hold_lease(&engine, &has_lease),
            keep_up(&engine, &has_lease),
            engine.recorder.run(&engine.feed),
            engine.health.watch(&engine.feed, &*engine.pool),
        );
    }])
}

async fn poll(engine: &Engine, has_lease: &AtomicBool) {
    loop {
        let is_well = engine.read_up_to_now(Depth::Log).await.is_ok();
        let pause = engine.mapping.poll_every;
        sleep(if is_well && has_lease.load(Relaxed) { pause } else { pause.max(SLOW_POLL) }).await;
    }
}

async fn hold_lease(engine: &Engine, has_lease: &AtomicBool) {
    loop {
        sleep(LEASE / 4).await;
        let name = engine.recorder.name(&engine.recorder.confirmed.borrow().progress.cursor.epoch);
        // If this one has a problem, another instance may do better.
        let wants_it = engine.health.problem().is_none();
        has_lease.store(wants_it && !engine.feed.is_led_by_another(&name, LEASE).await, Relaxed);
    }
}

/// A write to SQLite could make the application's transactions fail, so there the triggers prune.
async fn keep_up(engine: &Engine, has_lease: &AtomicBool) {
    let mut warned_at = None;
    while engine.plan().dialect != Dialect::Sqlite {
        sleep(UPKEEP_EVERY).await;
        if has_lease.load(Relaxed)
            && let Err(error) = tidy(engine).await
            && warned_at.is_none_or(|at: Instant| at.elapsed() > 60 * UPKEEP_EVERY)
        {
            warned_at = Some(Instant::now());
            tracing::warn!(cause = %error, "the outbox could not remove what is no longer needed");
        }
    }
}

async fn tidy(engine: &Engine) -> Result<(), Error> {
    let plan = engine.plan();
    while log::prune(&mut engine.pool.borrow().await?, &plan.log_schema).await? {}
    if install::has_old_triggers(&plan.schema) {
        install::retire(&engine.mapping, &*engine.pool).await?;
    }
    Ok(())
}
