//! `#[cache_evict]`. In outline:
//!
//! ```text
//! async fn save(&self, product: &Product) -> R { BODY }
//!
//! async fn save(&self, product: &Product) -> R {
//!     let mut evict = Evict::new(…);             // invalidates when dropped
//!     evict.add(keys of the arguments);
//!     let result = evict.run(async move { BODY }).await?;
//!     evict.add(keys of the result);
//!     evict.finish().await;
//!     Ok(result)
//! }
//! ```

#![expect(clippy::redundant_field_names, reason = "`darling(multiple)` expands to them")]

use darling::error::Accumulator;
use darling::{Error, FromMeta};
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::{Ident, LitStr, Path};

use crate::function::Function;
use crate::inputs::type_names;
use crate::options::{Computed, Expression, Lenient, List, Ttl};
use crate::recipe::Role;
use crate::scope::Scope;
use crate::template::{Placeholder, Template};
use crate::tokens::{cache_tokens, duration_tokens, support_path};

#[derive(FromMeta)]
struct Options {
    #[darling(multiple)]
    key: Vec<LitStr>,
    #[darling(multiple)]
    prefix: Vec<LitStr>,
    each: Lenient<Ident>,
    with: Lenient<List<Computed>>,
    matches_reader: Lenient<List<Ident>>,
    again_after: Lenient<Ttl>,
    cache: Lenient<Expression>,
    #[darling(rename = "crate")]
    runtime: Lenient<Path>,
}

struct Target {
    template: Template,
    is_prefix: bool,
}

struct Evict<'a> {
    options: &'a Options,
    scope: Scope<'a>,
    result: &'a Ident,
    targets: Vec<Target>,
}

pub fn expand(options: TokenStream, item: TokenStream) -> darling::Result<TokenStream> {
    let mut errors = Error::accumulator();
    let function = errors.handle(Function::parse(item, "cache_evict"));
    let (Some(function), Some(options)) =
        (&function, &crate::options::parse::<Options>(options, &mut errors))
    else {
        return errors.finish_with(TokenStream::new());
    };
    let (support, result) =
        (support_path(options.runtime.get()), Ident::new("result", Span::call_site()));
    let templates = options
        .key
        .iter()
        .map(|key| (key, false))
        .chain(options.prefix.iter().map(|prefix| (prefix, true)));
    let evict = Evict {
        options,
        scope: Scope {
            function,
            with: options.with.items(),
            result: Some(&result),
            support: &support,
        },
        result: &result,
        targets: templates
            .map(|(text, is_prefix)| Target {
                template: Template::parse(text, &mut errors),
                is_prefix,
            })
            .collect(),
    };
    evict.check(&mut errors);
    errors.finish()?;
    Ok(evict.expand())
}

impl Evict<'_> {
    fn check(&self, errors: &mut Accumulator) {
        let Options { each, with, matches_reader, again_after, cache, runtime, .. } = self.options;
        errors.extend(
            [
                each.error(),
                with.error(),
                matches_reader.error(),
                again_after.error(),
                cache.error(),
                runtime.error(),
            ]
            .into_iter()
            .flatten(),
        );
        if self.targets.is_empty() {
            errors.push(Error::custom(
                "name what to invalidate, with `key = \"product:<id>\"` or `prefix = \"product:\"`",
            ));
        }
        self.targets.iter().for_each(|target| _ = self.scope.check(&target.template, errors));
        for computed in with.items().iter().filter(|c| {
            self.has_result() && crate::function::mentions(&c.value.to_token_stream(), self.result)
        }) {
            let message = "`with` is evaluated before the body, so it cannot use `result`; name a field, as in `<result.id>`";
            errors.push(Error::custom(message).with_span(&computed.value));
        }
        for name in matches_reader.items() {
            let mut placeholders = self.targets.iter().flat_map(|t| &t.template.placeholders);
            if !placeholders.any(|placeholder| placeholder.root == *name) {
                let message =
                    format!("no template has `<{name}>`; remove it from `matches_reader`");
                errors.push(Error::custom(message).with_span(name));
            }
        }
        let Some(each) = each.get() else { return };
        let is_known = (each == self.result && self.has_result())
            || errors.handle(self.scope.argument(each, "each")).is_some();
        if is_known
            && !self
                .targets
                .iter()
                .any(|target| self.is_per_element(target) || target.template.is_broken)
        {
            errors.push(
                Error::custom(format!("no template uses the elements; put `<{each}>` in one"))
                    .with_span(each),
            );
        }
        for target in self.targets.iter().filter(|target| {
            self.is_per_element(target) && self.is_late(target) && each != self.result
        }) {
            errors.push(target.template.error("a template cannot name both `result` and the elements of an argument; write `each = result`"));
        }
    }

    /// False if an argument hides the name.
    fn has_result(&self) -> bool {
        !self.scope.function.arguments.iter().any(|argument| argument.name == *self.result)
    }

    fn names_result(&self, placeholder: &Placeholder) -> bool {
        self.has_result() && placeholder.root == *self.result
    }

    fn is_late(&self, target: &Target) -> bool {
        target.template.placeholders.iter().any(|placeholder| self.names_result(placeholder))
    }

    fn is_per_element(&self, target: &Target) -> bool {
        self.options.each.get().is_some_and(|each| self.scope.reaches(&target.template, each))
    }

    fn expand(&self) -> TokenStream {
        let Scope { function, support, .. } = self.scope;
        let (output, result) = (&function.output, self.result);
        let cache = cache_tokens(self.options.cache.get(), support);
        let again_after = match self.options.again_after.get() {
            Some(Ttl::Computed(expr)) => quote!(#expr),
            given => given
                .and_then(Ttl::fixed)
                .map_or(quote!(#support::AGAIN_AFTER), |time| duration_tokens(time.duration)),
        };
        let name = function.signature.ident.to_string();
        let registrations = self.targets.iter().map(|Target { template, is_prefix }| {
            let role = Role::Writer(self.options.matches_reader.items());
            let template = self.scope.describe(template, self.options.each.get(), role);
            quote!(#support::submit!(#support::Evicts {
                template: #template, is_prefix: #is_prefix,
                function: #name, file: ::core::file!(), line: ::core::line!(),
            });)
        });
        let (late, early): (Vec<&Target>, Vec<&Target>) =
            self.targets.iter().partition(|target| self.is_late(target));
        let add_early = self.add(&early, |target| {
            target.template.builder(support, |placeholder| self.append(placeholder))
        });
        // The body may consume the arguments, so their parts are rendered before it runs.
        let saved: Vec<&Placeholder> = late
            .iter()
            .flat_map(|t| &t.template.placeholders)
            .filter(|p| !self.names_result(p))
            .collect();
        let save = saved.iter().map(|placeholder| {
            let (computed, part) = (self.scope.computed([*placeholder]), self.append(placeholder));
            quote!({ #computed #support::KeyBuilder::default() #part })
        });
        let add_late = self.add(&late, |target| {
            target.template.builder(support, |placeholder| {
                match saved.iter().position(|p| std::ptr::eq(*p, placeholder)) {
                    Some(at) => quote!(.then(&__saved[#at])),
                    None => self.append(placeholder),
                }
            })
        });
        let (save, add_late) = match (late.len(), saved.len()) {
            (0, _) => (quote!(), quote!()),
            (_, 0) => (quote!(), quote!({ let #result = &__ok; #add_late })),
            _ => (quote!(let __saved = [#(#save),*];), quote!({ let #result = &__ok; #add_late })),
        };
        // Of an `impl Trait` nothing is known, so it counts as a plain value.
        let probe = quote!(#support::probe::Probe::<#output>::NEW);
        let probe = if matches!(output, syn::Type::Infer(_)) { probe } else { quote!((&&#probe)) };
        let body = function.body_future(&quote!(), &function.body);
        let inputs = type_names(&function.inputs(|_| true), support);
        let first = quote! {
            use #support::probe::traits::*;
            #(#registrations)*
            static __WRITER: #support::Writer = #support::Writer::new(#name);
            let __takes_connection = __WRITER.with_connection(#support::may_commit_later(&#inputs));
        };
        let keys = quote! {
            let mut __evict = #support::Evict::new(#cache, #again_after, __takes_connection);
            #add_early
            #save
        };
        function.rebuild(
            first,
            keys,
            quote! {
                let __outcome = #probe.__outcome();
                // An error is returned at once: held across an await, it could cost the future its `Send`.
                let __ok = match (__outcome.split)(__evict.run(#body).await) {
                    ::core::result::Result::Ok(__ok) => __ok,
                    ::core::result::Result::Err(__error) => return __error,
                };
                #add_late
                __evict.finish().await;
                (__outcome.wrap)(__ok)
            },
        )
    }

    /// `build()` cannot refuse a list that no signature shows, so its items are invalidated too.
    fn append(&self, placeholder: &Placeholder) -> TokenStream {
        let is_shown = self.scope.is_list(placeholder, self.options.each.get()).is_some();
        self.scope
            .append_with(placeholder, if is_shown { quote!(part) } else { quote!(part_or_list) })
    }

    /// The statements that render `targets` and hand them over.
    fn add(&self, targets: &[&Target], render: impl Fn(&Target) -> TokenStream) -> TokenStream {
        let push = |target: &&Target| {
            let early = target.template.placeholders.iter().filter(|_| !self.is_late(target));
            let (computed, key) = (self.scope.computed(early), render(target));
            let list = if target.is_prefix { quote!(__names.1) } else { quote!(__names.0) };
            match self
                .options
                .each
                .get()
                .and_then(|each| self.scope.variable(each))
                .filter(|_| self.is_per_element(target))
            {
                Some(each) => {
                    quote!(for #each in #each.iter() { #computed #list.extend(#key.finish_all()); })
                }
                None => quote!({ #computed #list.extend(#key.finish_all()); }),
            }
        };
        let pushes = targets.iter().map(push);
        if targets.is_empty() {
            return quote!();
        }
        quote!({
            let mut __names = (::std::vec::Vec::new(), ::std::vec::Vec::new());
            #(#pushes)*
            __evict.add(__names.0, __names.1);
        })
    }
}
