//! The measuring loops. Everyone goes through the same ones.

use std::hint::black_box;
use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, Barrier, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::Runtime;
use tokio::task::{JoinSet, coop};

use crate::database;
use crate::peer::{Peer, Shared};
use crate::server::Server;

pub const CALLERS: usize = 256;

type Task = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// Runs `work` on the runtime that hosts the caches that outlive one sample.
pub fn lasting<T>(work: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Runtime::new().expect("cannot start a runtime"));
    block_on(&RUNTIME, work)
}

/// Runs `work` on a runtime of its own, so that no connection or background task is left over to
/// slow the next sample.
pub fn isolated<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    block_on(&Runtime::new()?, work)
}

/// Erases the future's type, as `Task` does, or tokio is compiled anew for each peer and workload.
pub fn block_on<T>(runtime: &Runtime, work: impl Future<Output = T>) -> T {
    let mut output = None;
    let work: Pin<Box<dyn Future<Output = ()>>> = Box::pin(async { output = Some(work.await) });
    runtime.block_on(work);
    output.expect("the work has ended")
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Microseconds per call while `callers` tasks share out `ids` and make one call for each.
pub async fn crowd<S, F>(
    callers: usize,
    ids: Range<u64>,
    subject: &S,
    call: impl Fn(S, u64) -> F + Copy + Send + 'static,
) -> Result<f64>
where
    S: Clone + Send + 'static,
    F: Future<Output = Result<()>> + Send,
{
    let start = Instant::now();
    let mut tasks = JoinSet::new();
    for caller in 0..callers {
        let (ids, subject) = (ids.clone(), subject.clone());
        tasks.spawn::<Task>(Box::pin(async move {
            for id in ids.skip(caller).step_by(callers) {
                call(subject.clone(), id).await?;
                // Calls that never wait would otherwise starve the cache's own tasks.
                coop::consume_budget().await;
            }
            Ok(())
        }));
    }
    while let Some(outcome) = tasks.join_next().await {
        outcome??;
    }
    Ok(micros(start.elapsed()) / (ids.end - ids.start) as f64)
}

/// A crowd that reads each id once, and checks each answer.
pub async fn read_all<P: Shared>(callers: usize, ids: Range<u64>, peer: &Arc<P>) -> Result<f64> {
    crowd(
        callers,
        ids,
        peer,
        |peer, id| async move { database::check(id, peer.get(&id).await?.row) },
    )
    .await
}

/// Like [`read_all`], but the time runs until the values are in Redis.
pub async fn load_all<P: Shared>(callers: usize, ids: Range<u64>, peer: &Arc<P>) -> Result<f64> {
    let start = Instant::now();
    read_all(callers, ids.clone(), peer).await?;
    peer.settle().await?;
    Ok(micros(start.elapsed()) / (ids.end - ids.start) as f64)
}

/// Microseconds for each of `calls`: on the clock, of this process's processor time, and of Redis's.
pub async fn metered(
    redis: &Server,
    calls: u64,
    work: impl Future<Output = Result<f64>>,
) -> Result<[f64; 3]> {
    let own_time =
        || anyhow::Ok(Duration::try_from(clock_gettime(ClockId::ProcessCPUTime))?.as_secs_f64());
    let (in_redis, own) = (redis.processor_time()?, own_time()?);
    let on_the_clock = work.await?;
    let (own, in_redis) = (own_time()? - own, redis.processor_time()? - in_redis);
    Ok([on_the_clock, 1e6 * own / calls as f64, 1e6 * in_redis / calls as f64])
}

/// Nanoseconds per call, as each thread sees it. There is one thread per list of indices into
/// `keys`, and it goes round that list for `time`.
pub fn hammer<K: Sync, V>(
    peer: &impl Peer<K, V>,
    keys: &[K],
    orders: &[Vec<u32>],
    time: Duration,
) -> Result<f64> {
    on_threads(orders, time, &|order, time| lasting(spin(peer, keys, order, time)))
}

fn on_threads(
    orders: &[Vec<u32>],
    time: Duration,
    spin: &(dyn Fn(&[u32], Duration) -> Result<f64> + Sync),
) -> Result<f64> {
    let together = Barrier::new(orders.len());
    let run = |order| {
        together.wait();
        // The previous contender has emptied the processor's caches.
        spin(order, time / 4)?;
        spin(order, time)
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(orders.iter().map(|order| scope.spawn(|| run(order))));
        let each = threads.into_iter().map(|thread| thread.join().unwrap());
        Ok(each.sum::<Result<f64>>()? / orders.len() as f64)
    })
}

async fn spin<K, V>(
    peer: &impl Peer<K, V>,
    keys: &[K],
    order: &[u32],
    time: Duration,
) -> Result<f64> {
    let start = Instant::now();
    let mut calls = 0;
    // Reading the clock costs as much as a hit, so it is read once in a while.
    for chunk in order.chunks(512).cycle() {
        for &index in chunk {
            black_box(peer.get(black_box(&keys[index as usize])).await?);
        }
        calls += chunk.len();
        if start.elapsed() >= time {
            break;
        }
    }
    Ok(start.elapsed().as_nanos() as f64 / calls as f64)
}

pub fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}
