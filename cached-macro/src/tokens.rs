//! Pieces of code that more than one expansion emits.

use std::time::Duration;

use proc_macro2::{Group, Span, TokenStream, TokenTree};
use quote::quote;
use syn::Path;
use syn::spanned::Spanned;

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
