//! What goes wrong, and how it is put right.

use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};

use crate::crew::Process;
use crate::database::{HOT_ITEMS, items_of};
use crate::deployment::Deployment;
use crate::entries::report_key;
use crate::messages::Order;
use crate::run::Soak;

/// How often a fault that would pass by itself is renewed.
const RENEW_EVERY: Duration = Duration::from_millis(500);
const LEASE_ATTEMPTS: usize = 20;

#[derive(Clone, Copy)]
pub enum Fault {
    Kill,
    Snapshot,
    Failover,
    Freeze,
    CutSubscriptions,
    Full,
    KillLeaseHolder,
}

impl Fault {
    /// The kill comes first, because emptying Redis would hide from the audit what others left.
    pub const ALL: [Self; 7] = [
        Self::Kill,
        Self::Snapshot,
        Self::Failover,
        Self::Freeze,
        Self::CutSubscriptions,
        Self::Full,
        Self::KillLeaseHolder,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Kill => "Redis killed",
            Self::Snapshot => "old snapshot restored",
            Self::Failover => "failover",
            Self::Freeze => "Redis frozen",
            Self::CutSubscriptions => "subscriptions cut",
            Self::Full => "Redis full",
            Self::KillLeaseHolder => "lease holder killed",
        }
    }

    /// Whether invalidations may have to wait. A full Redis still deletes and publishes.
    pub fn is_outage(self) -> bool {
        !matches!(self, Self::Full | Self::KillLeaseHolder)
    }

    /// Returns once all servers and workers run again.
    pub async fn inflict(self, soak: &mut Soak, lasts: Duration) -> Result<()> {
        self.begin(&mut soak.redis)?;
        soak.crew.order(Order::WriteTo(vec![HOT_ITEMS, items_of(self)])).await?;
        let until = Instant::now() + lasts;
        while Instant::now() < until {
            self.renew(&mut soak.redis)?;
            sleep(RENEW_EVERY).await;
        }
        // Before a restart or failover, so that only a replay can delete these items again.
        soak.crew.order(Order::WriteTo(vec![HOT_ITEMS])).await?;
        self.end(soak).await
    }

    fn begin(self, redis: &mut Deployment) -> Result<()> {
        match self {
            Self::Kill => {
                redis.delete_snapshot()?;
                redis.kill();
            }
            Self::Snapshot => redis.save_snapshot()?,
            Self::Failover => redis.stop_replication()?,
            Self::Freeze => redis.primary().freeze(),
            Self::Full => redis.limit_memory()?,
            Self::CutSubscriptions | Self::KillLeaseHolder => {}
        }
        Ok(())
    }

    fn renew(self, redis: &mut Deployment) -> Result<()> {
        match self {
            Self::CutSubscriptions => redis.cut_subscriptions(),
            Self::Full => redis.fill_memory()?,
            _ => {}
        }
        Ok(())
    }

    async fn end(self, soak: &mut Soak) -> Result<()> {
        match self {
            Self::Kill | Self::Snapshot => soak.redis.restart()?,
            Self::Failover => soak.redis.fail_over()?,
            Self::Freeze => soak.redis.primary().thaw(),
            Self::CutSubscriptions => {}
            Self::Full => soak.redis.free_memory()?,
            Self::KillLeaseHolder => kill_lease_holder(soak).await?,
        }
        Ok(())
    }
}

/// The other workers are waiting for the holder's value when it dies.
async fn kill_lease_holder(soak: &mut Soak) -> Result<()> {
    let mut holder = soak.crew.remove_oldest();
    let report = take_lease(&mut holder, &soak.redis).await?;
    soak.crew.order(Order::AskForReport(report)).await?;
    sleep(Duration::from_millis(100)).await;
    soak.history.deaths.insert(holder.id, soak.clock.now());
    holder.kill(&mut soak.history)?;
    soak.crew.add_worker()?;
    soak.crew.order(Order::WriteTo(vec![HOT_ITEMS])).await?;
    // So that the waits for its other leases count towards this fault, and not the next phase.
    sleep(Duration::from_secs(2)).await;
    Ok(())
}

/// Gives the number of the leased report. A claim can time out on a busy machine.
async fn take_lease(holder: &mut Process, redis: &Deployment) -> Result<u32> {
    for _ in 0..LEASE_ATTEMPTS {
        let report = fastrand::u32(..);
        holder.order(&Order::HoldLease(report)).await?;
        sleep(Duration::from_millis(200)).await;
        if redis.has(&report_key(report)) {
            return Ok(report);
        }
    }
    bail!("worker {} takes no lease", holder.id)
}
