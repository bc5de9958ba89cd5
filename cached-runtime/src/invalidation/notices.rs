//! The messages by which instances tell each other of invalidations.

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::delivery::{RETRY_AFTER, publish};
use super::{Invalidator, Targets};
use crate::codec::Token;
use crate::key::Name;
use crate::l2::PROBE;

impl Invalidator {
    /// A MessagePack array of the sender's id, the keys and the prefixes.
    pub(super) fn notice(&self, keys: &[Name], prefixes: &[Name]) -> Bytes {
        rmp_serde::to_vec(&(self.id, keys, prefixes)).unwrap_or_default().into()
    }

    pub(super) fn receive(&self, notice: &[u8]) {
        match rmp_serde::from_slice::<(u128, Vec<Name>, _)>(notice) {
            Ok((sender, keys, _)) if sender == self.id => {
                if let [key] = &keys[..] {
                    self.echoes.lock().remove(key);
                }
            }
            Ok((_, keys, prefixes)) => self.apply_locally(&Targets { keys, prefixes }),
            // It could have named anything.
            Err(_) => self.apply_locally(&Targets::everything()),
        }
    }

    /// Publishes a notice of its own, and waits for it to come back behind the others.
    pub async fn hear_all_notices(&self) {
        loop {
            let key = Name::from(format!("{PROBE}:echo:{:x}", Token::new().0));
            let notice = self.notice(std::slice::from_ref(&key), &[]);
            let (sender, heard) = oneshot::channel();
            // Those of callers that have gone.
            self.echoes.lock().retain(|_, sender| !sender.is_closed());
            self.echoes.lock().insert(key, sender);
            if let Some(client) = self.l2.client()
                && publish(&client, notice).await
                && timeout(2 * self.l2.timeout, heard).await.is_ok()
            {
                return;
            }
            sleep(RETRY_AFTER).await;
        }
    }
}
