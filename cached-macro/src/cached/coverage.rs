//! Checks that the key covers all that the function is given.

use darling::Error;
use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::Ident;
use syn::ext::IdentExt;

use super::Cached;
use super::check::error;
use crate::function::{Argument, mentions};
use crate::options::Skipped;
use crate::tokens::respanned;
use crate::uses::{Use, uses_in};

impl Cached<'_> {
    pub(super) fn is_in_key(&self, name: &Ident) -> bool {
        self.scope.reaches(&self.key, name)
    }

    pub(super) fn is_wholly_in_key(&self, name: &Ident) -> bool {
        self.scope.fields_in(&self.key, name).iter().any(Vec::is_empty)
    }

    fn names_the_cache(&self, name: &Ident) -> bool {
        self.options.cache.get().is_some_and(|cache| mentions(&cache.to_token_stream(), name))
    }

    fn skipped(&self, name: &Ident) -> impl Iterator<Item = &Skipped> {
        self.options.skip.items().iter().filter(move |skipped| skipped.name == *name)
    }

    pub(super) fn check_skip(&self, Skipped { name, fields }: &Skipped) -> darling::Result<()> {
        if name != "self" || self.function.receiver().is_none() {
            self.scope.argument(name, "skip")?;
        }
        if self.scope.fields_in(&self.key, name).iter().any(|keyed| fields.starts_with(keyed)) {
            let path = spelled(name, fields);
            return Err(error(
                name.span(),
                format!("`{path}` is in the key, so remove it from `skip`"),
            ));
        }
        Ok(())
    }

    /// The error for an argument that the key leaves out, wholly or in part.
    pub(super) fn left_out(&self, Argument { name, .. }: &Argument) -> Option<Error> {
        let mut covered = self.scope.fields_in(&self.key, name);
        covered.extend(self.skipped(name).map(|skipped| skipped.fields.clone()));
        let in_cache = self
            .options
            .cache
            .get()
            .into_iter()
            .flat_map(|cache| uses_in(&syn::parse_quote!(#cache), name));
        covered.extend(in_cache.map(|found| found.fields));
        // A batch's key names its elements, and it has an error of its own if not.
        if self.options.each.get() == Some(name) || covered.iter().any(Vec::is_empty) {
            return None;
        }
        let template = self.key.literal.value();
        let add_to_key = |path: &str| {
            format!(
                "`{path}` is not in the key, so calls that differ only in it would share one value; \
                 write `key = \"{template}:<{}>\"`, or add `skip({path})` if the value does not depend on it",
                path.trim_start_matches("r#"),
            )
        };
        if covered.is_empty() {
            return Some(error(name.span(), add_to_key(&name.to_string())));
        }
        let is_covered = |found: &Use| covered.iter().any(|path| found.path().starts_with(path));
        let uses = uses_in(&self.function.code()?, name);
        let Use { fields, span, .. } = uses.into_iter().find(|found| !is_covered(found))?;
        let path = spelled(name, &fields);
        let message = if covered.iter().any(|inner| inner.starts_with(&fields)) {
            format!(
                "all of `{path}` is used here, but the key has only part of it; put `<{path}>` in \
                 the key, or add `skip({path})` if the value depends on no other part"
            )
        } else {
            add_to_key(&path)
        };
        Some(error(span, message))
    }

    /// Only the compiler knows whether a `#[cfg]` argument exists, so it raises those errors.
    pub(super) fn conditional_errors(&self) -> TokenStream {
        let conditional =
            self.function.arguments.iter().filter(|argument| !argument.cfg.is_empty());
        let errors = conditional.filter_map(|argument| {
            let (cfg, error) = (&argument.cfg, self.left_out(argument)?.write_errors());
            Some(quote!(#cfg { #error }))
        });
        errors.collect()
    }

    /// Demands `Self: SingleSource`, unless the attribute says whose data it is.
    pub(super) fn source_check(&self) -> Option<TokenStream> {
        let receiver = Ident::from(self.function.receiver()?.self_token);
        let is_explained = self.is_in_key(&receiver)
            || self.names_the_cache(&receiver)
            || self.skipped(&receiver).any(|skipped| skipped.fields.is_empty());
        let support = self.scope.support;
        let check = quote!(#support::require_single_source::<Self>(););
        (!is_explained).then(|| respanned(&check, receiver.span()))
    }

    /// A parameter that some argument's type has is in the key or skipped with that argument.
    pub(super) fn undetermined_generics(&self) -> impl Iterator<Item = Error> {
        let generics = &self.function.signature.generics;
        let names = generics
            .type_params()
            .map(|p| &p.ident)
            .chain(generics.const_params().map(|p| &p.ident));
        let output = self.function.output.to_token_stream();
        let undetermined = names.filter(move |name| {
            let mut having =
                self.function.arguments.iter().filter(|a| mentions(&a.ty.to_token_stream(), name));
            let is_returned = mentions(&output, name);
            !self.is_in_key(name)
                && !having.any(|argument| !is_returned || self.is_in_key(&argument.name))
        });
        undetermined.map(|name| {
            let message = format!(
                "the key does not say which `{name}` is meant; write `key = \"{}:<{}>\"`",
                self.key.literal.value(),
                name.unraw(),
            );
            error(name.span(), message)
        })
    }
}

fn spelled(name: &Ident, fields: &[String]) -> String {
    fields.iter().fold(name.to_string(), |path, field| format!("{path}.{field}"))
}
