//! The loader of a function with `stale_while_revalidate`.

use proc_macro2::{Group, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::Ident;

use super::Cached;
use crate::function::{Argument, mentions, referent};
use crate::tokens::respanned;

impl Cached<'_> {
    /// A loader that can also run in the background: it owns a copy of all that is borrowed.
    pub(super) fn owned_loader(&self) -> (TokenStream, TokenStream) {
        let (mut copies, mut borrows, mut body) = (quote!(), quote!(), self.function.body.clone());
        let support = self.scope.support;
        let mut own = |from: &Ident, to: &Ident, ty: TokenStream, mutability: TokenStream| {
            copies.extend({
                let copy =
                    respanned(&quote!(#support::copy_for_stale_while_revalidate), from.span());
                quote_spanned!(from.span()=> let #to = #copy::<#ty>(#from);)
            });
            borrows
                .extend(quote!(let #mutability #to = ::core::borrow::Borrow::<#ty>::borrow(&#to);));
        };
        for Argument { name, ty, is_mut, .. } in
            self.function.arguments.iter().filter(|a| a.is_whole)
        {
            if let Some(referent) = referent(ty).filter(|_| mentions(&body, name)) {
                own(
                    name,
                    name,
                    referent.to_token_stream(),
                    if *is_mut { quote!(mut) } else { quote!() },
                );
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
                own(&from, &to, ty, quote!());
                body = rename_self(body, &to);
            }
        }
        (copies, self.function.body_future(&borrows, &body))
    }
}

/// Replaces the value `self`, and leaves the path `self::` alone.
fn rename_self(tokens: TokenStream, name: &Ident) -> TokenStream {
    let mut tokens = tokens.into_iter().peekable();
    let next = || {
        let token = tokens.next()?;
        let starts_path = matches!(tokens.peek(), Some(TokenTree::Punct(p)) if p.as_char() == ':');
        Some(match token {
            TokenTree::Ident(ident) if ident == "self" && !starts_path => name.clone().into(),
            TokenTree::Group(group) => {
                let mut renamed = Group::new(group.delimiter(), rename_self(group.stream(), name));
                renamed.set_span(group.span());
                renamed.into()
            }
            other => other,
        })
    };
    std::iter::from_fn(next).collect()
}
