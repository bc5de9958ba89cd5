//! Settings of one function that can be changed while the program runs.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{FunctionState, Functions, Mode};
use crate::function::{Options, template_has_l2};

/// Overrides one function's options on one instance. What is `None` stays as it was written.
///
/// In a configuration file, times are text such as `"5s"` or `"off"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Switches {
    /// The levels that it may use, of those that the cache's own mode allows.
    pub mode: Option<Mode>,
    /// In place of `l1_ttl`, and of `hot_l1_ttl`.
    #[serde(with = "time")]
    pub l1_ttl: Option<Duration>,
    /// In place of `l2_ttl`.
    #[serde(with = "time")]
    pub l2_ttl: Option<Duration>,
    /// In place of `null_ttl`.
    #[serde(with = "time")]
    pub null_ttl: Option<Duration>,
    /// In place of the cache's share of verified hits.
    pub verify: Option<f64>,
}

/// Why a change of settings was refused. Nothing has been changed.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SwitchError(String);

/// The message itself, since `main` and `unwrap` print an error this way.
impl std::fmt::Debug for SwitchError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl SwitchError {
    pub(crate) fn check_share(share: f64) -> Result<(), Self> {
        if (0.0..=1.0).contains(&share) {
            return Ok(());
        }
        Err(Self(format!("`verify` is a share from 0 to 1, such as 0.001; it is {share}")))
    }
}

impl Switches {
    fn check(&self, template: &str) -> Result<(), SwitchError> {
        if !template_has_l2(template).map_err(SwitchError)?
            && self.l2_ttl.is_some_and(|ttl| !ttl.is_zero())
        {
            return Err(SwitchError(format!(
                "\"{template}\" is compiled with `l2_ttl = \"off\"`, so it cannot be given one"
            )));
        }
        self.verify.map_or(Ok(()), SwitchError::check_share)
    }

    /// Overrides one call's options, and the cache's `mode` for it.
    pub(crate) fn apply(&self, options: &mut Options, mode: &mut Mode) {
        let l1_ttl =
            if self.mode == Some(Mode::L2Only) { Some(Duration::ZERO) } else { self.l1_ttl };
        if let Some(ttl) = l1_ttl {
            options.l1_ttl = ttl;
            options.hot_l1_ttl = Duration::ZERO;
        }
        options.l2_ttl = self.l2_ttl.unwrap_or(options.l2_ttl);
        options.null_ttl = self.null_ttl.unwrap_or(options.null_ttl);
        *options = options.bounded();
        if let Some(own @ (Mode::L1Only | Mode::Off)) = self.mode
            && *mode != Mode::Off
        {
            *mode = own;
        }
    }
}

impl FunctionState {
    /// `None` if it has never had any, which spares most functions the lock.
    pub fn switches(&self) -> Option<Switches> {
        (self.options_version.load(SeqCst) > 0).then(|| *self.switches.read())
    }

    /// Takes its own from `all`. True if its mode or a TTL has changed.
    pub(super) fn switch(&self, all: &BTreeMap<String, Switches>) -> bool {
        let new = all.get(self.template()).copied().unwrap_or_default();
        let old = std::mem::replace(&mut *self.switches.write(), new);
        if new != old {
            self.options_version.fetch_add(1, SeqCst);
        }
        Switches { verify: old.verify, ..new } != old
    }
}

impl Functions {
    pub fn set_switches(&self, new: BTreeMap<String, Switches>) -> Result<(), SwitchError> {
        new.iter().try_for_each(|(template, switches)| switches.check(template))?;
        let all = self.all.lock();
        let changed = Vec::from_iter(all.iter().filter(|f| f.switch(&new)).map(|f| f.template()));
        #[cfg(feature = "verify")]
        self.instance.verifier.note_switches(new.values().any(|own| own.verify > Some(0.0)));
        *self.switches.lock() = new;
        drop(all);
        // A hit in L1 looks at no switch, so what was stored under the old ones has to go.
        if !changed.is_empty() {
            self.instance.l1.remove_functions(&changed);
        }
        Ok(())
    }
}

mod time {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

    pub fn serialize<S: Serializer>(time: &Option<Duration>, to: S) -> Result<S::Ok, S::Error> {
        time.map(|time| humantime::format_duration(time).to_string()).serialize(to)
    }

    /// As in the attribute, where `M` is no month.
    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
        let parse = |text: String| match text.trim().to_lowercase().as_str() {
            "off" => Ok(Duration::ZERO),
            time => humantime::parse_duration(time).map_err(|_| {
                D::Error::custom(format!(
                    "\"{text}\" is not a duration; write one like \"5s\", \"1h 30m\" or \"off\""
                ))
            }),
        };
        Option::deserialize(from)?.map(parse).transpose()
    }
}
