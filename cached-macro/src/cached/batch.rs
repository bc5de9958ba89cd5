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
    pub(super) fn batch_call(&self, ids: &Ident) -> TokenStream {
        let (support, output) = (self.scope.support, &self.function.output);
        let Ok(Argument { name: ids, ty, is_mut, .. }) = self.scope.argument(ids, "each") else {
            return quote!();
        };
        let (settings, parts, dependencies) = (self.settings(), self.parts(), self.dependencies());
        let shape = quote!(__shape);
        let (rules, begin, expiry) =
            (self.computed_rules(), self.begin_call(&shape), self.expiry(&shape));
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
        let loader = self.function.body_future(&narrowed, &self.function.body);
        quote! {
            #keep_mut
            let mut __batch = #new;
            let __shape = __batch.element;
            __batch.element = __shape #expiry;
            #(__batch #sheds;)*
            let __call = {
                #settings
                #rules
                let mut __call = ::core::option::Option::None;
                for __id in #ids.iter() {
                    let #ids = __id;
                    #parts
                    if __batch.misses(__id, __cache, __site, &__parts, __when) {
                        __call.get_or_insert_with(|| #begin).want(&__parts, #dependencies);
                    }
                }
                __call
            };
            if let ::core::option::Option::Some(__found) = __batch.acquire(__call).await {
                return __found;
            }
            #moved
            __batch.load(#loader).await
        }
    }
}
