//! A worker process: one cache with default settings, called at a steady pace. It takes orders on
//! its standard input, and tells of every call on its standard output.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use cached_runtime::Cache;
use tokio::io::{AsyncBufReadExt, BufReader, stdin};
use tokio::sync::RwLock;
use tokio::time::{sleep, timeout};

use crate::clock::Clock;
use crate::database::{ALL_ITEMS, Database, HOT_ITEMS, Item, ItemId};
use crate::entries::{Entry, Shop};
use crate::messages::{Assignment, Call, Event, Order, Request, Sample};

/// Less than `max_wait`, so that a caller whom only that sets free counts as unanswered.
const ANSWER_WITHIN: Duration = Duration::from_secs(8);

const READERS: usize = 4;
const READ_PAUSE_MS: Range<u64> = 5..25;
const WRITE_PAUSE_MS: Range<u64> = 30..110;
const SAMPLE_EVERY: Duration = Duration::from_millis(250);

struct Worker {
    shop: Shop,
    clock: Clock,
    /// Each call holds this for reading, so that taking it for writing waits for them all.
    calls: RwLock<()>,
    /// Likewise for each write.
    writable: RwLock<Vec<Range<ItemId>>>,
}

/// Returns when the input closes, so that a worker never outlives the soak.
pub async fn work(assignment: Assignment) -> Result<()> {
    let worker = Worker::new(assignment).await?;
    for _ in 0..READERS {
        tokio::spawn(worker.clone().keep_reading());
    }
    tokio::spawn(worker.clone().keep_writing());
    tokio::spawn(worker.clone().keep_sampling());
    let mut orders = BufReader::new(stdin()).lines();
    while let Some(line) = orders.next_line().await? {
        // In a task, so that the end of the input is noticed meanwhile.
        tokio::spawn(worker.clone().obey(serde_json::from_str(&line)?));
    }
    Ok(())
}

impl Worker {
    async fn new(assignment: Assignment) -> Result<Arc<Self>> {
        let cache = Cache::builder().redis(assignment.redis_url).build().await?;
        cache.clone().install()?;
        let database = Database::open(&assignment.database).await?;
        Ok(Arc::new(Self {
            shop: Shop { database, cache, worker: assignment.id },
            clock: Clock::since(assignment.epoch),
            calls: RwLock::default(),
            writable: RwLock::default(),
        }))
    }

    async fn obey(self: Arc<Self>, order: Order) {
        match order {
            Order::WriteTo(items) => *self.writable.write().await = items,
            Order::AwaitL2Hit => self.await_l2_hit().await,
            Order::HoldLease(number) => {
                tokio::spawn(async move { self.shop.report(number, Duration::MAX).await });
            }
            Order::AskForReport(number) => {
                tokio::spawn(async move { self.call(Request::Read(Entry::Report(number))).await });
            }
            Order::ReadEverything => self.read_everything().await,
            // Never released, so that no call begins after this.
            Order::Finish => std::mem::forget(self.calls.write().await),
        }
        tell(&Event::Done);
    }

    async fn keep_reading(self: Arc<Self>) {
        loop {
            let items = if fastrand::u8(..8) == 0 { HOT_ITEMS } else { ALL_ITEMS };
            self.call(Request::Read(any_entry_holding(fastrand::u32(items)))).await;
            sleep(Duration::from_millis(fastrand::u64(READ_PAUSE_MS))).await;
        }
    }

    async fn keep_writing(self: Arc<Self>) {
        loop {
            if let Some(items) = fastrand::choice(&*self.writable.read().await) {
                let id = fastrand::u32(items.clone());
                self.call(Request::Write(id)).await;
                // The moment at which reading one's own write is hardest.
                self.call(Request::Read(any_entry_holding(id))).await;
            }
            sleep(Duration::from_millis(fastrand::u64(WRITE_PAUSE_MS))).await;
        }
    }

    async fn keep_sampling(self: Arc<Self>) {
        let mut told = 0;
        loop {
            let (at, hits) = (self.clock.now(), self.l2_hits());
            tell(&Event::Sample(Sample { at, l2_hits: hits - told, peak_kib: peak_kib() }));
            told = hits;
            sleep(SAMPLE_EVERY).await;
        }
    }

    async fn read_everything(self: &Arc<Self>) {
        for id in ALL_ITEMS {
            for entry in Entry::holding(id).into_iter().filter(|e| e.item_ids().start == id) {
                self.call(Request::Audit(entry)).await;
            }
        }
    }

    async fn await_l2_hit(&self) {
        let before = self.l2_hits();
        while self.l2_hits() == before {
            sleep(Duration::from_millis(10)).await;
        }
    }

    fn l2_hits(&self) -> u64 {
        self.shop.cache.stats().families.iter().map(|family| family.l2_hits).sum()
    }

    async fn call(self: &Arc<Self>, request: Request) {
        let _under_way = self.calls.read().await;
        let began = self.clock.now();
        let answer = self.answer_in_time(request).await.map_err(|error| error.to_string());
        let ended = self.clock.now();
        tell(&Event::Call(Call { worker: self.shop.worker, request, began, ended, answer }));
    }

    /// In a task, so that a panic is recorded like any other failure.
    async fn answer_in_time(self: &Arc<Self>, request: Request) -> Result<Vec<Item>> {
        timeout(ANSWER_WITHIN, tokio::spawn(self.clone().answer(request))).await??
    }

    async fn answer(self: Arc<Self>, request: Request) -> Result<Vec<Item>> {
        match request {
            Request::Write(id) => Ok(self.shop.write(id).await?),
            Request::Read(entry) | Request::Audit(entry) => {
                let items = self.shop.read(entry).await?;
                let is_as_asked = items.iter().map(|item| item.id).eq(entry.item_ids());
                ensure!(is_as_asked, "got another entry's value: {items:?}");
                Ok(items)
            }
        }
    }
}

fn any_entry_holding(id: ItemId) -> Entry {
    let entries = Entry::holding(id);
    entries[fastrand::usize(..entries.len())]
}

fn tell(event: &Event) {
    println!("{}", serde_json::to_string(event).expect("an event is plain data"));
}

fn peak_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    peak.split_whitespace().next()?.parse().ok()
}
