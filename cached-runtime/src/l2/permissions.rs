//! Finds a missing permission when the cache connects, and not in the first call that needs it.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;

use super::{L2Client, Op, PROBE, Reply, StoreError};
use crate::codec::{Header, LEASE_AT, Token};
use crate::key::Name;

pub(super) async fn try_every_command(client: &L2Client, notice: Bytes) -> Result<(), StoreError> {
    let session = &client.session;
    let token = Token::new();
    let ttl = Duration::from_secs(2);
    let [key, marker] =
        ["entry", "marker"].map(|kind| Name::from(format!("{PROBE}:{kind}:{:x}", token.0)));
    let value = Bytes::copy_from_slice(&Header::released(token).to_bytes());
    let patch = Op::Patch {
        key: key.clone(),
        expect: value.slice(..LEASE_AT),
        value: value.slice(LEASE_AT..),
        ttl: 2 * ttl,
    };
    let mut replies = session
        .run(&[Op::Create { key: key.clone(), value, ttl }, Op::mark(marker.clone(), ttl)])
        .await;
    replies.extend(session.run(&[patch, Op::Get(marker.clone())]).await);

    // Each node of a Cluster has an ACL of its own.
    let keys_on_each = client.usable_shards().filter_map(|shard| session.key_on(shard, PROBE));
    let mut ops =
        Vec::from_iter(keys_on_each.map(|key| Op::Publish { key, notice: notice.clone() }));
    ops.extend([Op::Delete(marker.clone()), Op::Delete(key.clone())]);
    let keys = [key];
    let markers = [marker];
    let scans = join_all(client.usable_shards().map(|shard| session.scan(shard, PROBE, "", 0)));
    let (last, deleted, scanned) =
        tokio::join!(session.run(&ops), session.delete(&keys, &markers, notice), scans);

    let mut errors = Vec::new();
    for reply in replies.into_iter().chain(last) {
        if let Reply::Failed(error) = reply {
            errors.push(*error);
        }
    }
    errors.extend(deleted.err());
    errors.extend(scanned.into_iter().filter_map(Result::err));
    // A full Redis must not hide a missing permission.
    errors.into_iter().min_by_key(|error| !error.is_permanent).map_or(Ok(()), Err)
}
