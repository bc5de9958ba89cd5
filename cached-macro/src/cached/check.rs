//! What must hold between the options, the templates and the signature.

use darling::Error;
use darling::error::Accumulator;
use proc_macro2::Span;
use syn::Type;
use syn::ext::IdentExt;
use syn::spanned::Spanned;

use super::Cached;
use super::options::{enabled, may_be_on};
use crate::function::Argument;
use crate::options::{Time, Ttl};
use crate::spawns::check_join_sets;

pub(super) fn error(span: Span, message: impl std::fmt::Display) -> Error {
    Error::custom(message).with_span(&span)
}

impl Cached<'_> {
    pub(super) fn check(&self, errors: &mut Accumulator) {
        let meant = self.scope.check(&self.key, errors);
        self.dependencies.iter().for_each(|name| _ = self.scope.check(name, errors));
        self.options.skip.items().iter().for_each(|item| _ = errors.handle(self.check_skip(item)));
        // Otherwise one mistake would be reported again for each name that it hides.
        if !self.key.is_broken
            && self.options.skip.error().is_none()
            && self.options.with.error().is_none()
        {
            let is_checked =
                |a: &&Argument| a.cfg.is_empty() && !meant.contains(&a.name.unraw().to_string());
            let arguments = self.function.arguments.iter().filter(is_checked);
            errors.extend(arguments.filter_map(|argument| self.left_out(argument)));
            errors.extend(self.undetermined_generics());
        }
        if let Type::Infer(hidden) = &self.function.output {
            errors.push(error(
                hidden.span(),
                "the cache must know the value's type; name it in place of `impl Trait`",
            ));
        }
        errors.extend(check_join_sets(&self.function.body));
        errors.extend(self.times());
        errors.extend(self.combinations());
        errors.extend(self.batch());
    }

    fn times(&self) -> Vec<Error> {
        let options = self.options;
        let fixed = |ttl: Option<&Ttl>| ttl.and_then(Ttl::fixed);
        let (l1, l2) = (fixed(options.l1_ttl.get()), fixed(options.l2_ttl.get()));
        let mut errors = Vec::new();
        let bounded = [
            ("l1_ttl", l1),
            ("null_ttl", fixed(options.null_ttl.get())),
            ("hot_l1_ttl", enabled(&options.hot_l1_ttl)),
        ];
        for (name, time) in bounded {
            if let Some((time, l2)) = time
                .zip(l2)
                .filter(|(time, l2)| time.duration > l2.duration && !l2.duration.is_zero())
            {
                let limit = humantime::format_duration(l2.duration);
                errors.push(error(
                    time.span,
                    format!(
                        "`{name}` is above `l2_ttl`; make it \"{limit}\" or less, or raise `l2_ttl`"
                    ),
                ));
            }
        }
        if let Some(l2) =
            l2.filter(|l2| l2.duration.is_zero() && l1.is_some_and(|l1| l1.duration.is_zero()))
        {
            errors.push(error(
                l2.span,
                "both levels are off, so nothing would be cached; give one of them a TTL",
            ));
        }
        if let Some(wait) =
            options.max_wait.get().and_then(Ttl::fixed).filter(|wait| wait.duration.is_zero())
        {
            errors.push(error(
                wait.span,
                "with no `max_wait`, every caller would load; give it a time, such as \"10s\"",
            ));
        }
        errors
    }

    fn combinations(&self) -> Vec<Error> {
        let options = self.options;
        let span_of = |time: Option<Time>| time.map(|time| time.span);
        let (revalidates, falls_back) =
            (may_be_on(&options.stale_while_revalidate), may_be_on(&options.stale_if_error));
        let (l2_is_off, is_batch) = (options.l2_is_off(), options.each.is_given());
        let has_limit = options.max_loads.is_given() || options.load_rate.is_given();
        let (codec, max_loads) =
            (options.codec.get(), options.max_loads.get().and_then(|n| n.fixed()));
        let conflicts = [
            (
                revalidates,
                l2_is_off,
                "`stale_while_revalidate` answers from L2, which is off; give `l2_ttl` a time",
            ),
            (
                falls_back,
                l2_is_off,
                "`stale_if_error` answers from L2, which is off; give `l2_ttl` a time",
            ),
            (
                revalidates,
                is_batch,
                "`stale_while_revalidate` does not work with `each`; remove one of them",
            ),
            (
                falls_back,
                is_batch,
                "`stale_if_error` does not work with `each`; remove one of them",
            ),
            (
                options.not_found.get().map(|n| n.pattern.span()),
                is_batch,
                "in a batch, an id that is left out means \"nothing\"; remove `not_found`",
            ),
            (
                span_of(enabled(&options.hot_l1_ttl)),
                options.l1_ttl.get().is_some_and(Ttl::is_off),
                "`hot_l1_ttl` needs L1, which is off; give `l1_ttl` a time",
            ),
            (
                span_of(enabled(&options.shed_after)),
                !has_limit,
                "without a limit no call queues, so none can be shed; add `max_loads` or `load_rate`",
            ),
            (
                max_loads.map(|n| n.span()),
                max_loads.is_some_and(|n| *n == 0),
                "with `max_loads = 0` nothing could load; make it at least 1",
            ),
            (
                codec.map(|c| c.span()),
                codec.is_some_and(|c| c.value() != "json"),
                "the only codec to choose is \"json\"; leave `codec` out for the automatic one",
            ),
            (
                revalidates,
                self.function.renders_at_call() && self.context().is_some(),
                "a background reload evaluates `with` and `cache` again, but this future keeps no \
                 arguments; write `async fn`",
            ),
            (codec.map(|c| c.span()), l2_is_off, "`codec` is for L2, which is off; remove it"),
        ];
        let mut errors: Vec<Error> = conflicts
            .into_iter()
            .filter_map(|(span, holds, message)| Some(error(span.filter(|_| holds)?, message)))
            .collect();
        if revalidates.is_some() {
            errors.extend(self.mutable_borrows().map(|span| {
                error(span, "`stale_while_revalidate` reloads in the background from copies of the arguments, so it cannot take `&mut`; take `&` or a value")
            }));
        }
        errors
    }

    fn mutable_borrows(&self) -> impl Iterator<Item = Span> {
        let receiver = self
            .function
            .receiver()
            .filter(|r| matches!(r.kind, syn::ReceiverKind::Reference(_, _, Some(_))));
        let is_mutable = |argument: &&Argument| matches!(&argument.ty, Type::Reference(r) if r.mutability.is_some());
        let arguments =
            self.function.arguments.iter().filter(is_mutable).map(|argument| argument.name.span());
        receiver.map(|receiver| receiver.self_token.span).into_iter().chain(arguments)
    }

    fn batch(&self) -> Option<Error> {
        let ids = self.options.each.get()?;
        match self.scope.argument(ids, "each") {
            Err(unknown) => Some(unknown),
            Ok(_) if !self.is_in_key(ids) && !self.key.is_broken => Some(self.key.error(format!(
                "each element needs a key of its own; put `<{ids}>` in the template"
            ))),
            Ok(Argument { is_whole: false, .. }) => {
                Some(error(ids.span(), "`each` needs a plain argument, such as `ids: &[u64]`"))
            }
            Ok(_) => None,
        }
    }
}
