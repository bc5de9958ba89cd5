//! The requests that wait for one shard, in the batches that they will leave in.

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::{Op, Reply};

/// A batch is closed at this weight, about 180 reads or 35 fills of 1 KB. With heavier ones,
/// Redis and this process take turns to wait.
const BATCH_BYTES: usize = 48 << 10;
const OP_OVERHEAD: usize = 256;

const SPARE_BATCHES: usize = 8;

/// A larger request goes in pieces, one after the other.
const REQUEST_OPS: usize = 1_000;
const REQUEST_BYTES: usize = 1 << 20;

/// Past this, callers go to their loaders and do not queue.
const QUEUE_BYTES: usize = 64 << 20;

pub(crate) type Ops = SmallVec<Op, 1>;
pub(crate) type Replies = SmallVec<Reply, 1>;

/// Who gets a request's replies. It is dropped if there are none.
pub(super) enum ReplyTo {
    Nobody,
    Caller(oneshot::Sender<Replies>),
    /// For a request of one operation.
    Callback(Box<dyn FnOnce(Reply) + Send>),
}

/// Requests that go to L2 together.
#[derive(Default)]
pub(super) struct Batch {
    pub ops: Vec<Op>,
    /// For each request, how many operations it has.
    pub requests: Vec<(usize, ReplyTo)>,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct Queue {
    batches: Vec<Batch>,
    bytes: usize,
    /// Empty ones to use again, since growing a batch costs more than the rest of queueing.
    spare: Vec<Batch>,
}

impl Queue {
    pub fn is_full(&self) -> bool {
        self.bytes > QUEUE_BYTES
    }

    pub fn push(&mut self, ops: Ops, reply_to: ReplyTo) {
        if self.batches.last().is_none_or(|batch| batch.bytes >= BATCH_BYTES) {
            self.batches.push(self.spare.pop().unwrap_or_default());
        }
        let Some(batch) = self.batches.last_mut() else { return };
        let bytes: usize = ops.iter().map(|op| op.bytes() + OP_OVERHEAD).sum();
        self.bytes += bytes;
        batch.bytes += bytes;
        batch.requests.push((ops.len(), reply_to));
        batch.ops.extend(ops);
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    #[expect(clippy::drain_collect, reason = "the queue keeps its room, so no call allocates it")]
    pub fn take(&mut self) -> Vec<Batch> {
        self.bytes = 0;
        self.batches.drain(..).collect()
    }

    pub fn recycle(&mut self, ops: Vec<Op>, requests: Vec<(usize, ReplyTo)>) {
        if self.spare.len() < SPARE_BATCHES {
            self.spare.push(Batch { ops, requests, bytes: 0 });
        }
    }
}

pub(super) fn answer(requests: &mut Vec<(usize, ReplyTo)>, replies: Vec<Reply>) {
    let mut replies = replies.into_iter();
    for (count, reply_to) in requests.drain(..) {
        let mut theirs = Replies::from_iter(replies.by_ref().take(count));
        match reply_to {
            ReplyTo::Nobody => {}
            ReplyTo::Caller(caller) => _ = caller.send(theirs),
            ReplyTo::Callback(callback) => callback(theirs.remove(0)),
        }
    }
}

/// Takes as many of `ops` as one request may have.
pub(super) fn next_piece(ops: &mut Ops) -> Ops {
    let mut bytes = 0;
    let fits = |op: &&Op| {
        let had_room = bytes < REQUEST_BYTES;
        bytes += op.bytes();
        had_room
    };
    let count = ops.iter().take(REQUEST_OPS).take_while(fits).count();
    ops.drain(..count).collect()
}
