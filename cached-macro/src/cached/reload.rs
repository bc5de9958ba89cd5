//! The loader of a function with `stale_while_revalidate`.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::Ident;

use super::Cached;
use crate::function::{Argument, mentions, referent};
use crate::template::Placeholder;
use crate::tokens::{cache_tokens, renamed, respanned};

impl Cached<'_> {
    /// An expression that sums up the entries of `with` in the key, and the `cache` option. They
    /// may read task-locals, which a background task does not have.
    pub(super) fn context(&self) -> Option<TokenStream> {
        let (support, cache) = (self.scope.support, self.options.cache.get());
        let is_computed =
            |p: &&Placeholder| self.scope.trace([*p]).0.iter().any(|entry| !entry.is_place());
        let placeholders: Vec<_> = self.key.placeholders.iter().filter(is_computed).collect();
        let (computed, parts) =
            (self.scope.computed(placeholders.iter().copied()), self.part_list(&placeholders));
        let named = cache_tokens(cache, support);
        (cache.is_some() || !placeholders.is_empty()).then(|| {
            quote!({
                let __cache = #named;
                #computed
                let __context = #support::Context::of(__cache, __function, &#parts);
                __context
            })
        })
    }

    /// A loader that can also run in the background: it owns a copy of all that is borrowed.
    pub(super) fn owned_loader(&self) -> (TokenStream, TokenStream) {
        let (context, body) = (self.context(), self.loader_body());
        let mut copies = context
            .iter()
            .map(|context| quote!(let __context = #context;))
            .collect::<TokenStream>();
        let is_inline =
            self.scope.trace(&self.key.placeholders).0.iter().any(|entry| entry.leaves_closures());
        let check = context.map(|context| match is_inline {
            true => quote!(let __here = #context; __context.check(|| __here);),
            false => quote!(__context.check(|| #context);),
        });
        let (mut borrows, mut body) = (quote!(), quote!(#check { #body }));
        let support = self.scope.support;
        let mut own =
            |from: &Ident, to: &Ident, ty: TokenStream, cfg: &TokenStream, is_mut: bool| {
                let copy =
                    respanned(&quote!(#support::copy_for_stale_while_revalidate), from.span());
                copies.extend(quote_spanned!(from.span()=> #cfg let #to = #copy::<#ty>(#from);));
                let mutability = is_mut.then(|| quote!(mut));
                borrows.extend(
                    quote!(#cfg let #mutability #to = ::core::borrow::Borrow::<#ty>::borrow(&#to);),
                );
            };
        let is_own = |a: &&Argument| a.is_whole && !self.function.shadows(&a.name);
        for Argument { name, ty, is_mut, cfg, .. } in self.function.arguments.iter().filter(is_own)
        {
            if let Some(referent) = referent(ty).filter(|_| mentions(&body, name)) {
                own(name, name, referent.to_token_stream(), cfg, *is_mut);
            }
        }
        if let Some(receiver) = self.function.receiver() {
            let (from, to) =
                (Ident::from(receiver.self_token), Ident::new("__this", receiver.self_token.span));
            let ty = match &receiver.kind {
                syn::ReceiverKind::Reference(..) => Some(quote!(Self)),
                syn::ReceiverKind::Typed(_, ty) => referent(ty).map(ToTokens::to_token_stream),
                _ => None,
            };
            if let Some(ty) = ty.filter(|_| mentions(&body, &from)) {
                own(&from, &to, ty, &quote!(), false);
                body = renamed(body, "self", &to);
            }
        }
        (copies, self.function.body_future(&borrows, &body))
    }
}
