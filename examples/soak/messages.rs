//! What the soak and its workers tell each other, as lines of JSON.

use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::clock::Moment;
use crate::database::{Item, ItemId};
use crate::entries::Entry;

/// A replacement gets a new one.
pub type WorkerId = u32;

#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    pub id: WorkerId,
    pub redis_url: String,
    pub database: PathBuf,
    pub epoch: SystemTime,
}

/// A worker answers each with [`Event::Done`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Write to these items from now on. Done when no earlier write is under way.
    WriteTo(Vec<Range<ItemId>>),
    /// Done at the next hit in Redis.
    AwaitL2Hit,
    /// Start to load this report, and never finish.
    HoldLease(u32),
    /// Start to read this report.
    AskForReport(u32),
    /// Read every entry once.
    ReadEverything,
    /// Make no more calls. Done when the last has been recorded.
    Finish,
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    Call(Call),
    Sample(Sample),
    Done,
}

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub worker: WorkerId,
    pub request: Request,
    pub began: Moment,
    pub ended: Moment,
    /// The items as read or as written, or why there was no answer.
    pub answer: Result<Vec<Item>, String>,
}

impl Call {
    pub fn latency(&self) -> Duration {
        self.ended - self.began
    }

    pub fn is_write(&self) -> bool {
        matches!(self.request, Request::Write(_))
    }

    pub fn items(&self) -> &[Item] {
        self.answer.as_deref().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Request {
    Read(Entry),
    /// A read while nobody writes, which must match the database.
    Audit(Entry),
    Write(ItemId),
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub at: Moment,
    /// Since the worker's last sample.
    pub l2_hits: u64,
    /// The most that the worker has had resident, where the system tells.
    pub peak_kib: Option<u64>,
}
