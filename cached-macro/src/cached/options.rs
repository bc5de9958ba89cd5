//! The options of `#[two_level_cached]`, each on its own.

use darling::error::Accumulator;
use darling::util::{Flag, SpannedValue};
use darling::{Error, FromMeta};
use proc_macro2::{Span, TokenStream};
use syn::parse::{ParseStream, Parser};
use syn::visit::Visit;
use syn::{Expr, Ident, LitStr, Meta, Pat, Path, Token};

use crate::options::{Computed, Expression, Given, Lenient, List, Rate, Skipped, Time, Ttl};

#[derive(FromMeta)]
pub struct Options {
    pub key: Lenient<LitStr>,
    pub l1_ttl: Lenient<Ttl>,
    pub l2_ttl: Lenient<Ttl>,
    pub null_ttl: Lenient<Ttl>,
    pub not_found: Lenient<NotFound>,
    pub skip: Lenient<List<Skipped>>,
    pub with: Lenient<List<Computed>>,
    pub when: Lenient<Expression>,
    pub depends_on: Lenient<List<LitStr>>,
    pub each: Lenient<Ident>,
    pub expiry: Lenient<Expression>,
    pub weight: Lenient<Expression>,
    pub stale_while_revalidate: Lenient<Ttl>,
    pub stale_if_error: Lenient<Ttl>,
    pub hot_l1_ttl: Lenient<Time>,
    pub max_loads: Lenient<Given<SpannedValue<usize>>>,
    pub load_rate: Lenient<Given<Rate>>,
    pub shed_after: Lenient<Time>,
    pub max_wait: Lenient<Ttl>,
    pub version: Lenient<u32>,
    pub codec: Lenient<LitStr>,
    pub shared: Flag,
    pub outside_transaction: Flag,
    pub cache: Lenient<Expression>,
    #[darling(rename = "crate")]
    pub runtime: Lenient<Path>,
}

impl Options {
    pub fn parse(tokens: TokenStream, errors: &mut Accumulator) -> Option<Self> {
        let mut own = Error::accumulator();
        let options = crate::options::parse::<Self>(tokens, &mut own);
        let own = own.into_inner();
        // A required option that is only misspelt has been reported already.
        let is_suggested =
            |name: &str| own.iter().any(|error| error.to_string().contains(&format!("`{name}")));
        let missing =
            options.iter().flat_map(Self::missing).filter(|(name, _)| !is_suggested(name));
        let missing: Vec<Error> = missing
            .map(|(name, example)| {
                Error::custom(format!("`{name}` is required; add `{name} = {example}`"))
            })
            .collect();
        errors.extend(own.into_iter().chain(missing).chain(options.iter().flat_map(Self::errors)));
        options
    }

    fn missing(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let required = [
            (self.key.is_given(), ("key", "\"product:<id>\"")),
            (self.l1_ttl.is_given(), ("l1_ttl", "\"5s\"")),
            (self.l2_ttl.is_given(), ("l2_ttl", "\"30m\"")),
        ];
        required.into_iter().filter(|(is_given, _)| !is_given).map(|(_, option)| option)
    }

    fn errors(&self) -> impl Iterator<Item = Error> {
        macro_rules! errors_of {
            ($($option:ident)*) => { [$(self.$option.error()),*].into_iter().flatten() };
        }
        errors_of! {
            key l1_ttl l2_ttl null_ttl not_found skip with when depends_on each expiry weight
            stale_while_revalidate stale_if_error hot_l1_ttl max_loads load_rate shed_after max_wait
            version codec cache runtime
        }
    }

    pub fn l2_is_off(&self) -> bool {
        self.l2_ttl.get().is_some_and(Ttl::is_off)
    }

    pub fn has_null_ttl(&self) -> bool {
        self.null_ttl.get().is_some_and(|ttl| !ttl.is_off())
    }
}

/// The time of an option that is given, and not `"off"`.
pub fn enabled(option: &Lenient<Time>) -> Option<Time> {
    option.get().copied().filter(|time| !time.duration.is_zero())
}

/// The place of an option that is given, and not `"off"`.
pub fn may_be_on(option: &Lenient<Ttl>) -> Option<Span> {
    option.get().filter(|time| !time.is_off()).map(Ttl::span)
}

/// `not_found(Error::Missing)`, or `not_found(Error::Missing(_) => Error::Missing(id))`.
pub struct NotFound {
    pub pattern: Pat,
    pub guard: Option<Expr>,
    pub constructor: Expr,
}

impl NotFound {
    fn parse(input: ParseStream<'_>) -> syn::Result<Self> {
        let as_expression = input.fork().parse::<Expr>();
        let pattern = Pat::parse_multi(input)?;
        let guard = input.parse::<Option<Token![if]>>()?.map(|_| input.parse()).transpose()?;
        let constructor = match input.parse::<Option<Token![=>]>>()? {
            None if guard.is_none() && !has_gaps(&pattern) => as_expression?,
            _ => input.parse()?,
        };
        Ok(Self { pattern, guard, constructor })
    }
}

impl FromMeta for NotFound {
    fn from_meta(item: &Meta) -> darling::Result<Self> {
        let parsed = item.require_list().and_then(|list| Self::parse.parse2(list.tokens.clone()));
        parsed.map_err(|_| {
            Error::custom(
                "write `not_found(Error::Missing)`, or for an error with fields \
                 `not_found(Error::Missing(_) => Error::Missing(id))`",
            )
        })
    }
}

/// Whether the pattern leaves anything open, so that it cannot double as a constructor.
fn has_gaps(pattern: &Pat) -> bool {
    struct Gaps(bool);
    impl Visit<'_> for Gaps {
        fn visit_pat(&mut self, pattern: &Pat) {
            self.0 |= matches!(
                pattern,
                Pat::Wild(_)
                    | Pat::Rest(_)
                    | Pat::Or(_)
                    | Pat::Struct(syn::PatStruct { rest: Some(_), .. })
            );
            syn::visit::visit_pat(self, pattern);
        }
    }
    let mut gaps = Gaps(false);
    gaps.visit_pat(pattern);
    gaps.0
}
