//! The attributes of `cached-runtime`. Depend on that crate, which re-exports them.
//!
//! Each macro parses, then checks, then expands. Expansion cannot fail, and emits no cache
//! logic: only a description of the function, its key parts, and calls into the runtime.

#![warn(missing_docs)]

mod cached;
mod evict;
mod function;
mod inputs;
mod key;
mod options;
mod recipe;
mod scope;
mod spawns;
mod template;
mod tokens;
mod uses;

use proc_macro::TokenStream;

#[doc = include_str!("two_level_cached.md")]
#[proc_macro_attribute]
pub fn two_level_cached(options: TokenStream, item: TokenStream) -> TokenStream {
    or_original(cached::expand(options.into(), item.clone().into()), item)
}

#[doc = include_str!("cache_evict.md")]
#[proc_macro_attribute]
pub fn cache_evict(options: TokenStream, item: TokenStream) -> TokenStream {
    or_original(evict::expand(options.into(), item.clone().into()), item)
}

/// Renders a key template from the variables in scope: `key!("pms:product:<product.id>")`.
///
/// The result is the very key that `#[two_level_cached]` makes of the same template and values.
/// With a renamed runtime, add `crate = path` after the template.
#[proc_macro]
pub fn key(input: TokenStream) -> TokenStream {
    let errors = |error: darling::Error| {
        let errors = error.write_errors();
        quote::quote!({ #errors })
    };
    key::expand(input.into()).unwrap_or_else(errors).into()
}

/// On an error the function stays as it was, so that its callers and the editor still find it.
fn or_original(
    expanded: darling::Result<proc_macro2::TokenStream>,
    mut item: TokenStream,
) -> TokenStream {
    match expanded {
        Ok(tokens) => tokens.into(),
        Err(error) => {
            item.extend(TokenStream::from(error.write_errors()));
            item
        }
    }
}
