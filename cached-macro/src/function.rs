//! The annotated function. Its body stays opaque tokens, so that a half-typed one still expands.

use darling::Error;
use proc_macro2::{Delimiter, Group, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::parse::{ParseStream, Parser};
use syn::spanned::Spanned;
use syn::visit::Visit;
use syn::visit_mut::VisitMut;
use syn::{
    Attribute, Block, Expr, FnArg, Ident, Pat, ReturnType, Signature, Stmt, Type, Visibility,
};

/// A variable that the signature binds.
pub struct Argument {
    pub name: Ident,
    /// The type of the whole parameter.
    pub ty: Type,
    /// Whether it is the whole parameter, and not part of a pattern.
    pub is_whole: bool,
    pub is_mut: bool,
    /// Its `#[cfg]` attributes, which all code that names it must repeat.
    pub cfg: TokenStream,
}

/// What stands round the async block of a function that returns a future.
struct Wrapper {
    before: Vec<Stmt>,
    /// `Box::pin`, as `#[async_trait]` leaves it.
    call: Option<Expr>,
    /// `#[async_trait]` moves patterns into the block. They must come before the key.
    patterns: Vec<Stmt>,
}

pub struct Function {
    attributes: Vec<Attribute>,
    visibility: Visibility,
    pub signature: Signature,
    wrapper: Option<Wrapper>,
    pub arguments: Vec<Argument>,
    /// What awaiting the function gives, with `_` for each `impl Trait`.
    pub output: Type,
    pub body: TokenStream,
    body_span: Span,
}

impl Function {
    pub fn parse(item: TokenStream, attribute: &str) -> darling::Result<Self> {
        let parts = |input: ParseStream<'_>| -> syn::Result<(Vec<Attribute>, Visibility, Signature, Group)> {
            Ok((input.call(Attribute::parse_outer)?, input.parse()?, input.parse()?, input.parse()?))
        };
        let not_a_function = |_| {
            Error::custom(format!("`#[{attribute}]` goes on an async function that has a body"))
        };
        let (attributes, visibility, signature, block) =
            parts.parse2(with_visible_body(item)).map_err(not_a_function)?;
        let output = match &signature.output {
            ReturnType::Default => syn::parse_quote_spanned!(signature.ident.span()=> ()),
            ReturnType::Type(_, ty) => (**ty).clone(),
        };
        let arguments = signature.inputs.iter().flat_map(arguments_in).collect();
        let split =
            |input: ParseStream<'_>| Ok((input.call(Attribute::parse_inner)?, input.parse()?));
        let ((inner, body), body_span): ((Vec<Attribute>, TokenStream), _) =
            (split.parse2(block.stream())?, block.span());
        let attributes: Vec<Attribute> =
            attributes.into_iter().chain(inner.into_iter().map(outer)).collect();
        let is_ours = |a: &&Attribute| {
            a.path()
                .segments
                .last()
                .is_some_and(|s| s.ident == "two_level_cached" || s.ident == "cache_evict")
        };
        if let Some(second) = attributes.iter().find(is_ours) {
            let message = "a function takes one of these attributes; move the read into a function of its own, or repeat `key` in one `#[cache_evict]`";
            return Err(Error::custom(message).with_span(second.path()));
        }
        let mut function = Self {
            attributes,
            visibility,
            signature,
            wrapper: None,
            arguments,
            output,
            body,
            body_span,
        };
        if function.signature.asyncness.is_none() && function.unwrap_future().is_none() {
            let message = format!(
                "`#[{attribute}]` needs an async function: write `async fn`, or return an \
                 `impl Future` from a final `async move {{ … }}` block"
            );
            return Err(Error::custom(message).with_span(&function.signature.fn_token));
        }
        InferImplTrait.visit_type_mut(&mut function.output);
        Ok(function)
    }

    pub fn receiver(&self) -> Option<&syn::Receiver> {
        self.signature.receiver()
    }

    /// Takes the final async block as the body.
    fn unwrap_future(&mut self) -> Option<()> {
        let mut before = Block::parse_within.parse2(self.body.clone()).ok()?;
        let (call, block) = match before.pop()? {
            Stmt::Expr(Expr::Async(block), None) => (None, block),
            Stmt::Expr(Expr::Call(call), None) if call.args.len() == 1 => {
                match call.args.into_iter().next()? {
                    Expr::Async(block) => (Some(*call.func), block),
                    _ => return None,
                }
            }
            _ => return None,
        };
        let mut finder = FutureOutput(None);
        finder.visit_type(&self.output);
        self.output = finder.0?;
        let inner = block.attrs.iter();
        self.attributes.extend(inner.cloned().map(outer));
        let (patterns, rest): (Vec<Stmt>, Vec<Stmt>) =
            block.block.stmts.into_iter().partition(|s| self.take_pattern(s));
        self.body = rest.iter().map(|statement| self.excuse_rebinding(statement)).collect();
        self.wrapper = Some(Wrapper { before, call, patterns });
        Some(())
    }

    /// Recognizes `let (a, b) = … __arg1 …;`, and makes `a` and `b` the arguments.
    fn take_pattern(&mut self, statement: &Stmt) -> bool {
        let Stmt::Local(syn::Local { pat, init: Some(init), .. }) = statement else { return false };
        let source = init.expr.to_token_stream();
        let is_renamed =
            |a: &Argument| a.name.to_string().starts_with("__arg") && mentions(&source, &a.name);
        let Some(at) = self.arguments.iter().position(is_renamed) else { return false };
        let renamed = self.arguments.remove(at);
        let is_named = |argument: &Argument| argument.name != renamed.name;
        self.arguments
            .extend(bindings(pat, &renamed.ty, false, &renamed.cfg).into_iter().filter(is_named));
        true
    }

    /// `#[async_trait]` starts with `let id = id;`, which looks unused if only the key needs `id`.
    fn excuse_rebinding(&self, statement: &Stmt) -> TokenStream {
        let is_argument = |value: &Expr| matches!(value, Expr::Path(p) if self.arguments.iter().any(|a| p.path.is_ident(&a.name)));
        let rebinds = matches!(statement, Stmt::Local(syn::Local { init: Some(init), .. }) if is_argument(&init.expr));
        let excuse = rebinds.then(|| quote!(#[allow(unused_variables)]));
        quote!(#excuse #statement)
    }

    /// The original body as a future, with `prelude` before it.
    pub fn body_future(&self, prelude: &TokenStream, body: &TokenStream) -> TokenStream {
        let output = &self.output;
        // The unreachable return gives `?` and coercions the type that the signature gave them.
        let typed_return = quote_spanned! {Span::mixed_site()=>
            if let ::core::option::Option::Some(__typed) = ::core::option::Option::None::<#output> {
                return __typed;
            }
        };
        // The body has a block of its own, or what it imports could hide the return type.
        let body = quote_spanned!(Span::call_site().located_at(self.body_span)=> { #body });
        let mut block = Group::new(Delimiter::Brace, quote!(#typed_return #prelude #body));
        block.set_span(self.body_span);
        quote!(async move #block)
    }

    /// All of the function's own code, or `None` while it is half typed.
    pub fn code(&self) -> Option<Expr> {
        let (before, body) = (self.before(), &self.body);
        syn::parse2(quote!({ #(#before)* #body })).ok()
    }

    fn before(&self) -> &[Stmt] {
        self.wrapper.as_ref().map_or(&[], |wrapper| &wrapper.before)
    }

    /// Whether the returned future cannot reach all the arguments, because it may not borrow
    /// them or they have been moved. Keys are then made when the function is called.
    pub fn renders_at_call(&self) -> bool {
        let (Some(Wrapper { before, .. }), ReturnType::Type(_, future)) =
            (&self.wrapper, &self.signature.output)
        else {
            return false;
        };
        let (before, future) = (quote!(#(#before)*), future.to_token_stream().to_string());
        let is_moved = |a: &Argument| referent(&a.ty).is_none() && mentions(&before, &a.name);
        let takes_a_borrow = self.receiver().is_some()
            || self.arguments.iter().any(|argument| referent(&argument.ty).is_some());
        let borrows_nothing = future.contains("'static")
            || future.contains("use <")
            || !(future.starts_with("impl") || future.contains('\''));
        !future.contains("'async_trait")
            && (takes_a_borrow && borrows_nothing || self.arguments.iter().any(is_moved))
    }

    /// The arguments that have their names before the function's first statement.
    pub fn arguments_at_entry(&self) -> impl Iterator<Item = &Argument> {
        self.arguments.iter().filter(|argument| argument.is_whole || self.wrapper.is_none())
    }

    /// The function with a new body. `first` comes before all of the user's code, `keys` reads
    /// the arguments, and `rest` runs in the future.
    pub fn rebuild(&self, first: TokenStream, keys: TokenStream, rest: TokenStream) -> TokenStream {
        let Self { attributes, visibility, signature, .. } = self;
        let statements = match &self.wrapper {
            None => quote!(#keys #rest),
            Some(Wrapper { before, call, patterns }) => {
                let (outside, inside) = match self.renders_at_call() {
                    false => (quote!(#(#before)*), keys),
                    true if self.changes_arguments() => (quote!(#(#before)* #keys), quote!()),
                    true => (quote!(#keys #(#before)*), quote!()),
                };
                let future = quote!(async move { #(#patterns)* #inside #rest });
                let future = call.as_ref().map_or(future.clone(), |call| quote!(#call(#future)));
                quote!(#outside #future)
            }
        };
        quote!(#(#attributes)* #visibility #signature { #first #statements })
    }

    /// Whether the statements before the async block shadow or may assign an argument. A key
    /// shows an argument as the block sees it.
    fn changes_arguments(&self) -> bool {
        self.arguments.iter().any(|argument| argument.is_mut || self.shadows(&argument.name))
    }

    /// Whether a statement before the async block binds `name` again.
    pub fn shadows(&self, name: &Ident) -> bool {
        self.before().iter().any(|statement| {
            matches!(statement, Stmt::Local(local) if bound_names(&local.pat).iter().any(|b| b.ident == *name))
        })
    }
}

/// A `$body:block` from a declarative macro comes in an invisible group, which this removes.
fn with_visible_body(item: TokenStream) -> TokenStream {
    let mut tokens: Vec<TokenTree> = item.into_iter().collect();
    while let Some(TokenTree::Group(group)) = tokens
        .pop_if(|last| matches!(last, TokenTree::Group(g) if g.delimiter() == Delimiter::None))
    {
        tokens.extend(group.stream());
    }
    tokens.into_iter().collect()
}

/// The body's `#![allow(…)]` cannot stay, since the body no longer comes first.
fn outer(attribute: Attribute) -> Attribute {
    Attribute { style: syn::AttrStyle::Outer, ..attribute }
}

fn arguments_in(input: &FnArg) -> Vec<Argument> {
    match input {
        FnArg::Receiver(_) => Vec::new(),
        FnArg::Typed(typed) => {
            let cfg = typed.attrs.iter().filter(|attribute| attribute.path().is_ident("cfg"));
            bindings(&typed.pat, &typed.ty, matches!(*typed.pat, Pat::Ident(_)), &quote!(#(#cfg)*))
        }
    }
}

fn bindings(pattern: &Pat, ty: &Type, is_whole: bool, cfg: &TokenStream) -> Vec<Argument> {
    let argument = |b: &syn::PatIdent| Argument {
        name: b.ident.clone(),
        ty: ty.clone(),
        is_whole,
        is_mut: b.mutability.is_some(),
        cfg: cfg.clone(),
    };
    bound_names(pattern).into_iter().map(argument).collect()
}

pub fn bound_names(pattern: &Pat) -> Vec<&syn::PatIdent> {
    struct Bindings<'a>(Vec<&'a syn::PatIdent>);
    impl<'a> Visit<'a> for Bindings<'a> {
        fn visit_pat_ident(&mut self, binding: &'a syn::PatIdent) {
            self.0.push(binding);
        }
    }
    let mut found = Bindings(Vec::new());
    found.visit_pat(pattern);
    found.0
}

/// Finds the `T` of `Output = T`, or of `BoxFuture<'_, T>`.
struct FutureOutput(Option<Type>);

impl Visit<'_> for FutureOutput {
    fn visit_path_segment(&mut self, segment: &syn::PathSegment) {
        let syn::PathArguments::AngleBracketed(generics) = &segment.arguments else { return };
        if !segment.ident.to_string().ends_with("Future") {
            return syn::visit::visit_path_segment(self, segment);
        }
        match generics.args.last() {
            Some(syn::GenericArgument::AssocType(output)) => self.0 = Some(output.ty.clone()),
            Some(syn::GenericArgument::Type(output)) => self.0 = Some(output.clone()),
            _ => {}
        }
    }
}

struct InferImplTrait;

impl VisitMut for InferImplTrait {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::ImplTrait(_) => *ty = syn::parse_quote_spanned!(ty.span()=> _),
            _ => syn::visit_mut::visit_type_mut(self, ty),
        }
    }
}

/// Whether `name` occurs in `tokens`, other than as a field or method. Format strings count.
pub fn mentions(tokens: &TokenStream, name: &Ident) -> bool {
    let mut dots = 0;
    tokens.clone().into_iter().any(|token| {
        let is_member = dots == 1;
        dots =
            if matches!(&token, TokenTree::Punct(p) if p.as_char() == '.') { dots + 1 } else { 0 };
        match token {
            TokenTree::Ident(ident) => !is_member && ident == *name,
            TokenTree::Group(group) => mentions(&group.stream(), name),
            TokenTree::Literal(text) => {
                ["}", ":"].iter().any(|end| text.to_string().contains(&format!("{{{name}{end}")))
            }
            TokenTree::Punct(_) => false,
        }
    })
}

/// The `T` of `&T`, unless the reference is `'static` and so as good as owned.
pub fn referent(ty: &Type) -> Option<&Type> {
    match ty {
        Type::Group(group) => referent(&group.elem),
        Type::Reference(reference)
            if reference.lifetime.as_ref().is_none_or(|l| l.ident != "static") =>
        {
            Some(&reference.elem)
        }
        _ => None,
    }
}
