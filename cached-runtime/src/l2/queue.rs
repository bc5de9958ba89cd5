//! The requests that wait for one shard, in the batches that they will leave in.

use std::collections::VecDeque;

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::{Op, Reply};

/// A batch is closed at this weight, about 180 reads or 35 fills of 1 KB. With heavier ones,
/// Redis and this process take turns to wait.
const BATCH_BYTES: usize = 48 << 10;
const OP_OVERHEAD: usize = 256;

/// A larger request goes in pieces, one after the other.
const REQUEST_OPS: usize = 1_000;
const REQUEST_BYTES: usize = 1 << 20;

/// Past this, callers go to their loaders and do not queue.
const QUEUE_BYTES: usize = 64 << 20;

pub(crate) type Ops = SmallVec<[Op; 1]>;
pub(crate) type Replies = SmallVec<[Reply; 1]>;

/// Who gets a request's replies. It is dropped if there are none.
pub(super) enum ReplyTo {
    Nobody,
    Caller(oneshot::Sender<Replies>),
    /// For a request of one operation.
    Callback(Box<dyn FnOnce(Reply) + Send>),
}

/// Requests that go to L2 together.
pub(super) struct Batch {
    pub ops: Vec<Op>,
    /// For each request, how many operations it has.
    pub requests: Vec<(usize, ReplyTo)>,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct Queue {
    batches: VecDeque<Batch>,
    bytes: usize,
    /// How many requests the last batch has had.
    last_len: usize,
}

impl Queue {
    pub fn is_full(&self) -> bool {
        self.bytes > QUEUE_BYTES
    }

    pub fn push(&mut self, ops: Ops, reply_to: ReplyTo) {
        if self.batches.back().is_none_or(|batch| batch.bytes >= BATCH_BYTES) {
            // Growing a batch step by step costs more than the rest of queueing.
            let len = self.last_len;
            self.batches.push_back(Batch {
                ops: Vec::with_capacity(len),
                requests: Vec::with_capacity(len),
                bytes: 0,
            });
        }
        let Some(batch) = self.batches.back_mut() else { return };
        let bytes: usize = ops.iter().map(|op| op.bytes() + OP_OVERHEAD).sum();
        self.bytes += bytes;
        batch.bytes += bytes;
        batch.requests.push((ops.len(), reply_to));
        batch.ops.extend(ops);
        self.last_len = batch.requests.len();
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub fn take(&mut self) -> VecDeque<Batch> {
        self.bytes = 0;
        std::mem::take(&mut self.batches)
    }
}

pub(super) fn answer(requests: Vec<(usize, ReplyTo)>, replies: Vec<Reply>) {
    let mut replies = replies.into_iter();
    for (count, reply_to) in requests {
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
