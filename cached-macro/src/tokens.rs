//! Pieces of code that more than one expansion emits.

use std::time::Duration;

use proc_macro2::{Group, Span, TokenStream, TokenTree};
use quote::quote;

use syn::spanned::Spanned;
use syn::{Ident, Path};

use crate::options::Expression;

pub fn duration_tokens(duration: Duration) -> TokenStream {
    let nanos = duration.as_nanos() as u64;
    quote!(::core::time::Duration::from_nanos(#nanos))
}

/// The module that expansions call into.
pub fn support_path(runtime: Option<&Path>) -> TokenStream {
    runtime.map_or(quote!(::cached_runtime::__private), |runtime| quote!(#runtime::__private))
}

/// Moves `tokens` to `span` for error messages, and leaves their hygiene alone.
pub fn respanned(tokens: &TokenStream, span: Span) -> TokenStream {
    let relocate = |mut token: TokenTree| {
        let hygiene = token.span();
        if let TokenTree::Group(group) = &token {
            token = Group::new(group.delimiter(), respanned(&group.stream(), span)).into();
        }
        token.set_span(hygiene.located_at(span));
        token
    };
    tokens.clone().into_iter().map(relocate).collect()
}

/// The `cache` option as an `Option<&Cache>`.
pub fn cache_tokens(cache: Option<&Expression>, support: &TokenStream) -> TokenStream {
    match cache {
        Some(cache) => quote::quote_spanned!(cache.span()=> #support::named(&#cache)),
        None => quote!(::core::option::Option::None),
    }
}

/// Replaces the variable `from`, and leaves a path such as `self::` alone.
pub fn renamed(tokens: TokenStream, from: &str, to: &Ident) -> TokenStream {
    let mut tokens = tokens.into_iter().peekable();
    let next = || {
        let token = tokens.next()?;
        let starts_path = matches!(tokens.peek(), Some(TokenTree::Punct(p)) if p.as_char() == ':');
        Some(match token {
            TokenTree::Ident(ident) if ident == from && !starts_path => to.clone().into(),
            TokenTree::Group(group) => {
                let mut new = Group::new(group.delimiter(), renamed(group.stream(), from, to));
                new.set_span(group.span());
                new.into()
            }
            other => other,
        })
    };
    std::iter::from_fn(next).collect()
}
