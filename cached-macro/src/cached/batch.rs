//! The expansion of a function with `each`: look every id up, then run the body on the rest.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::Ident;
use syn::spanned::Spanned;

use super::Cached;
use super::options::enabled;
use crate::function::{Argument, referent};
use crate::tokens::respanned;

impl Cached<'_> {
    /// The statements that read the arguments, and those that run afterwards.
    pub(super) fn batch_call(&self, ids: &Ident) -> (TokenStream, TokenStream) {
        let (support, output) = (self.scope.support, &self.function.output);
        let Ok(Argument { name: ids, ty, is_mut, .. }) = self.scope.argument(ids, "each") else {
            return Default::default();
        };
        let (settings, parts, dependencies) = (self.settings(), self.parts(), self.dependencies());
        let shape = quote!(__shape);
        let (begin, expiry) = (self.begin_call(&shape), self.expiry(&shape));
        let sheds = enabled(&self.options.shed_after)
            .map(|time| quote_spanned!(time.span=> .sheds()))
            .into_iter();
        let mutability = is_mut.then(|| quote!(mut));
        let (moved, narrowed) = match referent(ty) {
            Some(referent) => (
                quote!(let __missing: <#referent as ::std::borrow::ToOwned>::Owned = __batch.missing();),
                quote!(let #mutability #ids: &#referent = ::core::borrow::Borrow::borrow(&__missing);),
            ),
            None => (
                quote!(let __missing: #ty = __batch.missing();),
                quote!(let #mutability #ids = __missing;),
            ),
        };
        // The signature's `mut` now belongs to a variable that the body never sees.
        let keep_mut = is_mut.then(|| quote!(let _ = &mut #ids;));
        let outcome = quote!((&&#support::probe::Probe::<#output>::NEW).__outcome());
        let new = respanned(&quote!(#support::Batch::new(#outcome)), output.span());
        let loader = self.function.body_future(&narrowed, &self.loader_body());
        let (matching, may_look_up) = (self.matching(ids), !self.function.renders_at_call());
        let keys = quote! {
            #keep_mut
            let mut __batch = #new;
            let __shape = __batch.element;
            __batch.element = __shape #expiry;
            #(__batch #sheds;)*
            #matching
            let __call = {
                #settings
                let mut __call = ::core::option::Option::None;
                for __id in #ids.iter() {
                    let #ids = __id;
                    #parts
                    if __batch.misses(__id, __cache, __function, __options, &__parts, __caching.is_on() && #may_look_up) {
                        __call.get_or_insert_with(|| #begin).add_key(&__parts, #dependencies);
                    }
                }
                __call
            };
        };
        let rest = quote! {
            if let ::core::option::Option::Some(__found) = __batch.acquire(__call).await {
                return __found;
            }
            #moved
            __batch.load(#loader).await
        };
        (keys, rest)
    }

    /// If `with` computes the key's part from an id alone, tells the batch how, so that it can
    /// match a row whose id is spelled differently.
    fn matching(&self, ids: &Ident) -> Option<TokenStream> {
        let placeholders = self.key.placeholders.iter();
        let of_ids: Vec<_> =
            placeholders.filter(|p| self.scope.trace([*p]).1.contains(ids)).collect();
        let (computed, sources) = self.scope.trace(of_ids.iter().copied());
        if computed.is_empty()
            || computed.iter().any(|entry| entry.leaves_closures())
            || sources.iter().any(|source| source != ids)
        {
            return None;
        }
        let (computed, parts) =
            (self.scope.computed(of_ids.iter().copied()), self.part_list(&of_ids));
        Some(quote!(__batch.match_by(__function, |__function, #ids| {
            #computed
            let __key = __function.pack(&#parts);
            __key
        });))
    }
}
