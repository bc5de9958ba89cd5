//! The expansion. In outline:
//!
//! ```text
//! async fn product(&self, id: u64) -> R { BODY }
//!
//! async fn product(&self, id: u64) -> R {
//!     static DEFINITION: Definition = …;                 // template, TTLs, source line
//!     let shape = …;                             // how R wraps the cached value
//!     let call = {
//!         let parts = (&id, ());
//!         if let Some(found) = hit(function, &parts, shape) { return found; }
//!         Call::new(function, …).with_key(&parts)    // owns the rendered key
//!     };
//!     Load::new(call, shape, async move { BODY }).await
//! }
//! ```

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::Ident;
use syn::spanned::Spanned;

use super::Cached;
use super::options::{NotFound, enabled, may_be_on};
use crate::function::{Argument, mentions};
use crate::inputs::{are_open, type_names};
use crate::options::Ttl;
use crate::recipe::Role;
use crate::spawns::with_inheriting_spawns;
use crate::template::Placeholder;
use crate::tokens::{cache_tokens, duration_tokens, respanned};

impl Cached<'_> {
    pub(super) fn expand(&self) -> TokenStream {
        let (support, definition) = (self.scope.support, self.definition());
        let (keys, rest) = match self.options.each.get() {
            Some(ids) => self.batch_call(ids),
            None => self.single_call(),
        };
        let (source_check, errors) = (self.source_check(), self.conditional_errors());
        let inputs = self.function.inputs(|name| !self.is_wholly_in_key(name));
        let (type_names, are_open) = (type_names(&inputs, support), are_open(&inputs, support));
        let if_unknown = !self.options.outside_transaction.is_present();
        let first = quote! {
            use #support::probe::traits::*;
            #definition
            #source_check
            #errors
            let __function = __DEFINITION.function(::core::any::type_name_of_val(&|| ()), || #type_names);
            let __in_transaction = __function.is_in_transaction(#if_unknown, || #are_open);
        };
        self.function.rebuild(first, keys, rest)
    }

    fn definition(&self) -> TokenStream {
        let (options, support) = (self.options, self.scope.support);
        let (template, pattern) = (&self.key.literal, self.key.pattern());
        let names = [&self.key].into_iter().chain(&self.dependencies);
        let names = names.map(|name| self.scope.describe(name, options.each.get(), Role::Reader));
        let source =
            format!("{} {}", self.function.signature.to_token_stream(), self.function.body);
        let source_hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(source);
        let function = self.function.signature.ident.to_string();
        let (shared, version) = (options.shared.is_present(), options.version.get().unwrap_or(&0));
        let computed = self.ttls().map(|(_, ttl)| matches!(ttl, Some(Ttl::Computed(_))));
        let times =
            [("hot_l1_ttl", options.hot_l1_ttl.get()), ("shed_after", options.shed_after.get())];
        let times = times.map(|(name, time)| (name, time.copied())).into_iter();
        let fields = times
            .chain([(
                "load_interval",
                options.load_rate.get().and_then(|rate| Some(rate.fixed()?.0)),
            )])
            .chain(self.durations().map(|(name, ttl)| (name, ttl.and_then(Ttl::fixed))))
            .filter_map(|(name, time)| {
                let (name, duration) = (format_ident!("{name}"), duration_tokens(time?.duration));
                Some(quote!(#name: #duration,))
            });
        let max_loads = options.max_loads.get().and_then(|count| Some(*count.fixed()?)).into_iter();
        quote! {
            static __DEFINITION: #support::Definition = #support::Definition {
                template: #template,
                pattern: #pattern,
                names: &[#(#names),*],
                source_hash: #source_hash,
                function: #function,
                file: ::core::file!(),
                line: ::core::line!(),
                shared: #shared,
                version: #version,
                computed: [#(#computed),*],
                options: #support::Options { #(#fields)* #(max_loads: #max_loads,)* ..#support::Options::DEFAULT },
                instantiations: ::std::sync::OnceLock::new(),
            };
            #support::submit!(#support::Registered(&__DEFINITION));
        }
    }

    fn ttls(&self) -> [(&'static str, Option<&Ttl>); 3] {
        let options = self.options;
        [
            ("l1_ttl", options.l1_ttl.get()),
            ("l2_ttl", options.l2_ttl.get()),
            ("null_ttl", options.null_ttl.get()),
        ]
    }

    /// The times that may be expressions.
    fn durations(&self) -> impl Iterator<Item = (&'static str, Option<&Ttl>)> {
        self.ttls().into_iter().chain([
            ("stale_while_revalidate", self.options.stale_while_revalidate.get()),
            ("stale_if_error", self.options.stale_if_error.get()),
            ("max_wait", self.options.max_wait.get()),
        ])
    }

    /// `let __parts = …;`, after the entries of `with`.
    pub(super) fn parts(&self) -> TokenStream {
        let parts = self.part_list(&Vec::from_iter(&self.key.placeholders));
        let computed = self
            .scope
            .computed(self.dependencies.iter().chain([&self.key]).flat_map(|t| &t.placeholders));
        quote!(#computed let __parts = #parts;)
    }

    /// `(a, (b, ()))`
    pub(super) fn part_list(&self, placeholders: &[&Placeholder]) -> TokenStream {
        let parts = placeholders.iter().rev().map(|placeholder| self.scope.part(placeholder));
        parts.fold(quote!(()), |rest, part| quote!((#part, #rest)))
    }

    /// Binds what is evaluated once, before `with` hides any argument.
    pub(super) fn settings(&self) -> TokenStream {
        let support = self.scope.support;
        let cache = cache_tokens(self.options.cache.get(), support);
        let when = self.options.when.get().map_or(quote!(true), ToTokens::to_token_stream);
        let generics = &self.function.signature.generics;
        let is_generic = |argument: &&Argument| {
            let (ty, keyword) =
                (argument.ty.to_token_stream(), Ident::new("impl", Span::call_site()));
            mentions(&ty, &keyword)
                || generics.type_params().any(|param| mentions(&ty, &param.ident))
        };
        let in_key =
            self.function.arguments.iter().filter(is_generic).filter(|a| self.is_in_key(&a.name));
        let generic_parts: Vec<&Ident> = in_key.map(|argument| &argument.name).collect();
        let generic_parts = match generic_parts[..] {
            [] => quote!(""),
            _ => quote!(::core::any::type_name_of_val(&(#(&#generic_parts,)*))),
        };
        let options = self.computed_options();
        quote! {
            let __cache = #cache;
            let __caching = #support::Caching::new(#when, __in_transaction);
            let __generic_parts = #generic_parts;
            #options
        }
    }

    /// Binds `__options`, which is `Some` if a time or a limit is an expression.
    fn computed_options(&self) -> TokenStream {
        let support = self.scope.support;
        let times = self
            .durations()
            .filter_map(|(name, time)| Some((format_ident!("{name}"), time?.computed()?)));
        let mut fields: TokenStream = times.map(|(name, value)| quote!(#name: #value,)).collect();
        let loads = self.options.max_loads.get().and_then(|loads| loads.computed());
        fields.extend(loads.map(|loads| quote!(max_loads: #loads,)));
        let rate = self.options.load_rate.get().and_then(|rate| rate.computed());
        fields
            .extend(rate.map(|rate| quote!(load_interval: #support::Options::interval_at(#rate),)));
        if fields.is_empty() {
            return quote!(let __options = ::core::option::Option::None;);
        }
        quote! {
            let __options = #support::Options { #fields ..__DEFINITION.options };
            let __options = ::core::option::Option::Some(&__options);
        }
    }

    /// An expression of type `Call`, for values that `shape` describes.
    pub(super) fn begin_call(&self, shape: &TokenStream) -> TokenStream {
        let support = self.scope.support;
        // Spanned so that a missing trait is reported on the user's return type.
        let output = self.function.output.span();
        let at_output = |tokens: TokenStream| respanned(&tokens, output);

        let comparable = quote!((&&&&&__value).__compare());
        let value_type = match self.options.codec.get() {
            _ if self.options.l2_is_off() => quote!((&&&__value).__serialize(#comparable.0)),
            Some(_) => {
                let json = at_output(quote!(__value.json(#comparable)));
                quote!(#support::if_json!(#json))
            }
            None => at_output(quote!(__value.automatic(#comparable))),
        };
        quote! {{
            let __value = #shape.value();
            #support::Call::new(__cache, __function, __options, #value_type, __caching, __generic_parts)
        }}
    }

    pub(super) fn dependencies(&self) -> TokenStream {
        // A part of the key has been checked already, and must not give a second error.
        let append = |placeholder: &Placeholder| {
            if !self.key.placeholders.iter().any(|keyed| keyed.text == placeholder.text) {
                return self.scope.append(placeholder);
            }
            let (support, part) = (self.scope.support, self.scope.part(placeholder));
            quote!(.part(#support::Part::value(&#part)))
        };
        let names = self.dependencies.iter().map(|name| name.render(self.scope.support, append));
        quote!(&[#(#names),*])
    }

    /// The calls that teach `shape` which values are "nothing", how long each is kept, and
    /// what it weighs.
    pub(super) fn expiry(&self, shape: &TokenStream) -> TokenStream {
        let expiry = self.options.expiry.get().map(|expiry| quote!(.expiry(#expiry)));
        let empty = self
            .options
            .has_null_ttl()
            .then(|| quote!(.empty_is_null((&&&#shape.value()).__is_empty().0)));
        let weight = self.options.weight.get().map(|weight| quote!(.weight(#weight)));
        quote!(#expiry #empty #weight)
    }

    /// The statements that read the arguments, and those that run afterwards.
    fn single_call(&self) -> (TokenStream, TokenStream) {
        let (options, support, output) = (self.options, self.scope.support, &self.function.output);
        let shape = quote!(__shape);
        let probe = quote!((&&&#support::probe::Probe::<#output>::NEW));
        let (settings, parts, dependencies) = (self.settings(), self.parts(), self.dependencies());
        let (begin, expiry) = (self.begin_call(&shape), self.expiry(&shape));
        let sheds = enabled(&options.shed_after).map(|time| quote_spanned!(time.span=> .sheds()));
        let can_fail =
            may_be_on(&options.stale_if_error).map(|span| quote_spanned!(span=> .can_fail()));
        let may_be_nothing = options.not_found.is_given() || options.expiry.is_given();
        let null_check =
            options.null_ttl.get().filter(|_| options.has_null_ttl() && !may_be_nothing).map(
                |ttl| {
                    let span = ttl.fixed().map_or(output.span(), |time| time.span);
                    let kinds = quote!((#probe.__optional(), (&&&__shape.value()).__is_empty().1));
                    let kinds = respanned(&kinds, span);
                    quote!(#support::probe::require_nothing(__shape.value(), #kinds);)
                },
            );
        let (mut hit, blamed_shape) = (quote!(#support::hit), respanned(&shape, output.span()));
        let (mut make_missing, mut prepare_missing, mut absence) = (quote!(), quote!(), quote!(()));
        if let Some(NotFound { pattern, guard, constructor }) = options.not_found.get() {
            let (guard, new) =
                (guard.iter(), respanned(&quote!(#support::Missing::new), pattern.span()));
            hit = quote!(#support::hit_or);
            // Before `with`, so that the constructor sees the arguments as they were passed.
            prepare_missing = quote!(let __missing = || #constructor;);
            make_missing =
                quote!(, || ::core::option::Option::Some(#support::Fallible::fail(__missing())));
            absence = quote!(#new(__shape, |__error| ::core::matches!(__error, #pattern #(if #guard)*), __missing()));
        }
        // An answer must not be older than the first poll, so keys made before it look nothing up.
        let lookup = (!self.function.renders_at_call()).then(|| quote! {
            if __caching.is_on() {
                if let ::core::option::Option::Some(__found) = #hit(__cache, __function, __options, &__parts, #blamed_shape #make_missing) {
                    return __found;
                }
            }
        });
        let keys = quote! {
            // In a block that ends before the await, so that a hit keeps it all in registers.
            let (__call, __shape, __absence) = {
                let __shape = #probe.__shape();
                #null_check
                #settings
                #prepare_missing
                #parts
                #lookup
                (#begin.with_key(&__parts, #dependencies), __shape #expiry #sheds #can_fail, #absence)
            };
        };
        (keys, self.finish())
    }

    /// The body, in which spawned tasks stay part of the load.
    pub(super) fn loader_body(&self) -> TokenStream {
        with_inheriting_spawns(self.function.body.clone(), self.scope.support)
    }

    fn finish(&self) -> TokenStream {
        let support = self.scope.support;
        let shape = respanned(&quote!(__shape), self.function.output.span());
        let load =
            |loader: TokenStream| quote!(#support::Load::new(__call, #shape, __absence, #loader));
        let run = if may_be_on(&self.options.stale_if_error).is_some() {
            quote!(__load.or_stale())
        } else {
            quote!((&mut __load))
        };
        if let Some(revalidates) = may_be_on(&self.options.stale_while_revalidate) {
            let (copies, loader) = self.owned_loader();
            let (load, revalidate) = (load(loader), quote_spanned!(revalidates=> .revalidate()));
            return quote! {
                #copies
                let mut __load = #load;
                let __result = #run.await;
                __load #revalidate;
                __result
            };
        }
        let load = load(self.function.body_future(&quote!(), &self.loader_body()));
        match may_be_on(&self.options.stale_if_error) {
            Some(_) => quote!(#load.or_stale().await),
            None => quote!(#load.await),
        }
    }
}
