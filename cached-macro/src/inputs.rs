//! What a function is given that could be a database connection.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::parse::{ParseStream, Parser};
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, Expr, Ident, Member};

use crate::function::Function;
use crate::tokens::renamed;
use crate::uses::{Use, uses_in};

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
            let mut paths = vec![Vec::new()];
            for Use { plain_fields, .. } in uses {
                paths.extend((1..=plain_fields.len()).map(|len| plain_fields[..len].to_vec()));
            }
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

    /// The body, less what is under `#[cfg]` and so may name a field that does not exist.
    fn searchable_code(&self) -> Option<Expr> {
        // `#[async_trait]` renames `self`.
        let receiver = Ident::new("self", Span::call_site());
        let mut code =
            syn::parse2(renamed(self.code()?.into_token_stream(), "__self", &receiver)).ok()?;
        RemoveConditional.visit_expr_mut(&mut code);
        Some(code)
    }
}

struct RemoveConditional;

impl VisitMut for RemoveConditional {
    fn visit_block_mut(&mut self, block: &mut syn::Block) {
        block.stmts.retain(|statement| !is_conditional(statement));
        visit_mut::visit_block_mut(self, block);
    }

    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        match expr {
            _ if is_conditional(expr) => *expr = syn::parse_quote!(()),
            Expr::Match(choice) => choice.arms.retain(|arm| !is_conditional(arm)),
            Expr::Struct(literal) => {
                let fields = std::mem::take(&mut literal.fields).into_iter();
                literal.fields = fields.filter(|field| !is_conditional(field)).collect();
            }
            _ => {}
        }
        visit_mut::visit_expr_mut(self, expr);
    }
}

fn is_conditional(code: &impl ToTokens) -> bool {
    let attributes = |input: ParseStream<'_>| {
        let attributes = input.call(Attribute::parse_outer)?;
        input.parse::<TokenStream>().map(|_| attributes)
    };
    let attributes = attributes.parse2(code.to_token_stream()).unwrap_or_default();
    attributes.iter().any(|attribute| attribute.path().is_ident("cfg"))
}

fn place(root: &Ident, fields: &[Member]) -> TokenStream {
    quote!(#root #(.#fields)*)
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
