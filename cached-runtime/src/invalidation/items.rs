//! Small lists in L2, whose items are an id and a number.

use std::time::Duration;

use bytes::{Buf, Bytes};

use crate::codec::MAGIC;
use crate::key::Name;
use crate::l2::{ITEM_LEN, Op, Reply};

/// With no `number`, it removes the item.
pub(super) fn set(key: Name, id: u128, number: Option<u64>, ttl: Duration) -> Op {
    let expect = Bytes::copy_from_slice(&id.to_be_bytes());
    let value = number.map(|number| item(id, number)).unwrap_or_default();
    Op::SetItem { key, expect, value, ttl }
}

pub(super) fn item(id: u128, number: u64) -> Bytes {
    [&id.to_be_bytes()[..], &number.to_be_bytes()].concat().into()
}

pub(super) fn read(reply: &Reply) -> impl Iterator<Item = (u128, u64)> {
    let list = if let Reply::Found(list) = reply { list.strip_prefix(&MAGIC) } else { None };
    let (items, _) = list.unwrap_or_default().as_chunks::<ITEM_LEN>();
    items.iter().map(|item| &item[..]).map(|mut item| (item.get_u128(), item.get_u64()))
}
