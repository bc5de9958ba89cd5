//! What a function is given that could be a database connection.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::{Expr, Ident, Member};

use crate::function::Function;
use crate::tokens::renamed;
use crate::uses::uses_in;

/// `self`, an argument, or a field of either.
pub struct Input<'a> {
    place: TokenStream,
    cfg: Option<&'a TokenStream>,
}

impl Function {
    /// `self` and the arguments that `counts`, with the fields of each that the body uses.
    pub fn inputs(&self, counts: impl Fn(&Ident) -> bool) -> Vec<Input<'_>> {
        let receiver = self.receiver().map(|receiver| (Ident::from(receiver.self_token), None));
        let arguments = self.arguments_at_entry().filter(|argument| counts(&argument.name));
        let arguments = arguments.map(|argument| (argument.name.clone(), Some(&argument.cfg)));
        let code = self.searchable_code();
        let mut inputs = Vec::new();
        for (root, cfg) in receiver.into_iter().chain(arguments) {
            let uses = code.iter().flat_map(|code| uses_in(code, &root));
            let mut paths = Vec::from_iter(uses.map(|found| found.plain_fields));
            paths.push(Vec::new());
            let mut spellings = Vec::new();
            for path in paths {
                let place = place(&root, &path);
                if !spellings.contains(&place.to_string()) {
                    spellings.push(place.to_string());
                    inputs.push(Input { place, cfg });
                }
            }
        }
        inputs
    }

    /// `None` if some of it is under `#[cfg]`, and so may name a field that does not exist.
    fn searchable_code(&self) -> Option<Expr> {
        let code = self.code()?.into_token_stream();
        if has_cfg(code.clone()) {
            return None;
        }
        // `#[async_trait]` renames `self`.
        syn::parse2(renamed(code, "__self", &Ident::new("self", Span::call_site()))).ok()
    }
}

fn place(root: &Ident, fields: &[Member]) -> TokenStream {
    quote!(#root #(.#fields)*)
}

fn has_cfg(tokens: TokenStream) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Group(group) => has_cfg(group.stream()),
        other => other.to_string().starts_with("cfg"),
    })
}

/// An array of the names of their types.
pub fn type_names(inputs: &[Input<'_>], support: &TokenStream) -> TokenStream {
    let name = |Input { place, cfg }: &Input<'_>| quote!(#cfg #support::type_name_of(|| &#place));
    let names = inputs.iter().map(name);
    quote!([#(#names),*])
}

/// An array that says for each whether it is in a transaction, if its type can tell.
pub fn are_open(inputs: &[Input<'_>], support: &TokenStream) -> TokenStream {
    let ask = |Input { place, cfg }: &Input<'_>| quote!(#cfg (&&&&&#support::probe::Probe::of(&#place)).__is_open(&#place));
    let answers = inputs.iter().map(ask);
    quote!([#(#answers),*])
}
