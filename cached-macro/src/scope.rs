//! The names that an attribute's templates may use.

use darling::Error;
use darling::error::Accumulator;
use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::Ident;
use syn::ext::IdentExt;

use crate::function::{Argument, Function, mentions};
use crate::options::Computed;
use crate::template::{Placeholder, Template};
use crate::tokens::respanned;
use crate::uses::{field_name, is_named_after, uses_in};

pub struct Scope<'a> {
    pub function: &'a Function,
    pub with: &'a [Computed],
    /// The name of a writer's `Ok` value.
    pub result: Option<&'a Ident>,
    pub support: &'a TokenStream,
}

impl Scope<'_> {
    /// A later one hides an earlier one of the same name.
    fn variables(&self) -> impl Iterator<Item = Ident> {
        let receiver = self.function.receiver().map(|receiver| Ident::from(receiver.self_token));
        let arguments = self.function.arguments.iter().map(|argument| &argument.name);
        let constants =
            self.function.signature.generics.const_params().map(|constant| &constant.ident);
        let computed = self.with.iter().map(|computed| &computed.name);
        receiver.into_iter().chain(
            self.result.into_iter().chain(constants).chain(arguments).chain(computed).cloned(),
        )
    }

    /// The variable as its owner spelled it, with that span and hygiene.
    pub fn variable(&self, name: &Ident) -> Option<Ident> {
        self.variables().filter(|variable| variable.unraw() == name.unraw()).last()
    }

    fn is_type(&self, placeholder: &Placeholder) -> bool {
        placeholder.is_type() && self.variable(&placeholder.root).is_none()
    }

    /// Returns the names that mistaken placeholders were probably meant to be.
    pub fn check(&self, template: &Template, errors: &mut Accumulator) -> Vec<String> {
        template.require_text(errors);
        let mut meant = template
            .reject_foreign_syntax(|name| self.variables().any(|v| v.unraw() == name), errors);
        for placeholder @ Placeholder { root, text, .. } in &template.placeholders {
            let variables: Vec<Ident> = self.variables().collect();
            let is_miscased = variables.iter().any(|v| v.to_string().eq_ignore_ascii_case(text))
                && root != "Self"
                && !self
                    .function
                    .signature
                    .generics
                    .type_params()
                    .any(|param| param.ident == *root);
            if self.variable(root).is_some() || (placeholder.is_type() && !is_miscased) {
                continue;
            }
            let nearest = nearest(root, variables.iter().filter(|name| *name != "self"));
            let advice = match &nearest {
                _ if root == "self" => "this function has no `self`".into(),
                Some(name) => format!(
                    "did you mean `<{}>`?",
                    text.replacen(&root.unraw().to_string(), name, 1)
                ),
                None => format!("add the argument, or compute it with `with({root} = …)`"),
            };
            errors.push(template.error(format!("`<{text}>` names no argument; {advice}")));
            meant.extend(nearest);
        }
        meant
    }

    /// The argument called `name`, which `option` refers to.
    pub fn argument(&self, name: &Ident, option: &str) -> darling::Result<&Argument> {
        let arguments = &self.function.arguments;
        arguments.iter().find(|argument| argument.name == *name).ok_or_else(|| {
            let advice = match nearest(name, arguments.iter().map(|argument| &argument.name)) {
                _ if name == "self" => "this function has no `self`".into(),
                Some(nearest) => format!("did you mean `{nearest}`?"),
                None => "remove it".into(),
            };
            Error::custom(format!("`{name}` in `{option}` is not an argument; {advice}"))
                .with_span(name)
        })
    }

    /// The entries of `with` that `placeholders` need, in order, and the variables behind them all.
    pub fn trace<'p>(
        &self,
        placeholders: impl IntoIterator<Item = &'p Placeholder>,
    ) -> (Vec<&Computed>, Vec<Ident>) {
        let mut needed: Vec<Ident> =
            placeholders.into_iter().map(|placeholder| placeholder.root.unraw()).collect();
        let mut used = Vec::new();
        for computed in self.with.iter().rev() {
            if needed.contains(&computed.name.unraw()) {
                needed.retain(|name| *name != computed.name.unraw());
                let value = computed.value.to_token_stream();
                let types =
                    self.function.signature.generics.type_params().map(|param| param.ident.clone());
                needed.extend(
                    self.variables()
                        .chain(types)
                        .filter(|name| mentions(&value, name))
                        .map(|name| name.unraw()),
                );
                used.insert(0, computed);
            }
        }
        (used, needed)
    }

    /// Whether `template` depends on `name`, directly or through `with`.
    pub fn reaches(&self, template: &Template, name: &Ident) -> bool {
        self.trace(&template.placeholders).1.contains(&name.unraw())
    }

    /// The fields of `argument` that `template` holds. An empty path stands for all of it.
    pub fn fields_in(&self, template: &Template, argument: &Ident) -> Vec<Vec<String>> {
        let direct = template.placeholders.iter().filter(|p| p.root.unraw() == argument.unraw());
        let direct = direct.map(|placeholder| placeholder.fields.iter().map(field_name).collect());
        let mut paths = Vec::new();
        for Computed { name, value } in self.trace(&template.placeholders).0 {
            let found = uses_in(value, argument).into_iter().map(|found| match &found.getter {
                Some(method) if name != argument && is_named_after(name, method) => found.path(),
                _ => found.fields,
            });
            if name == argument {
                // After `with(q = q.normalized())`, `<q.page>` is still only a part of `q`.
                let (whole, parts): (Vec<_>, Vec<_>) = found.partition(Vec::is_empty);
                let direct = Vec::from_iter(direct);
                paths.extend(if whole.is_empty() || direct.is_empty() { whole } else { direct });
                paths.extend(parts);
                return paths;
            }
            paths.extend(found);
        }
        paths.extend(direct);
        paths
    }

    /// The `let` statements of `with` that `placeholders` need.
    pub fn computed<'p>(
        &self,
        placeholders: impl IntoIterator<Item = &'p Placeholder>,
    ) -> TokenStream {
        let statement = |Computed { name, value }: &Computed| quote!(let #name = &(#value););
        self.trace(placeholders).0.into_iter().map(statement).collect()
    }

    /// A reference to a placeholder's value.
    pub fn value(&self, placeholder: &Placeholder) -> TokenStream {
        if self.is_type(placeholder) {
            return placeholder.type_name(self.support);
        }
        placeholder.value(&self.root(placeholder))
    }

    fn root(&self, placeholder: &Placeholder) -> Ident {
        self.variable(&placeholder.root).unwrap_or(placeholder.root.clone())
    }

    /// A placeholder's value as the runtime's `Part`, which a lookup needs.
    pub fn part(&self, placeholder: &Placeholder) -> TokenStream {
        let (support, value) = (self.support, self.value(placeholder));
        if self.is_type(placeholder) {
            return quote!(*#value);
        }
        let span = self.root(placeholder).span();
        let probe =
            respanned(&quote!((&&&&&&#support::probe::Probe::of(__value)).__part(__value)), span);
        quote!({ let __value = #value; #probe })
    }

    /// `.part(…)` for a `KeyBuilder`.
    pub fn append(&self, placeholder: &Placeholder) -> TokenStream {
        self.append_with(placeholder, quote!(part))
    }

    /// The same, by another of its methods.
    pub fn append_with(&self, placeholder: &Placeholder, method: TokenStream) -> TokenStream {
        let (value, method) =
            (self.value(placeholder), respanned(&method, self.root(placeholder).span()));
        quote!(.#method(#value))
    }
}

fn nearest<'a>(name: &Ident, candidates: impl Iterator<Item = &'a Ident>) -> Option<String> {
    let name = name.unraw().to_string().to_lowercase();
    let candidates = candidates.map(|candidate| candidate.unraw().to_string());
    candidates.min_by_key(|candidate| strsim::osa_distance(&name, candidate))
}
