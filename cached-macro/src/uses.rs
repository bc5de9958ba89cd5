//! Finds the fields of an argument that some code reads.

use proc_macro2::{Spacing, Span, TokenStream, TokenTree};
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Expr, Ident, Member, Pat, Stmt, Token};

use crate::function::{bound_names, mentions};

/// One read of the argument, such as `query.page`. With no fields, it is a read of all of it.
pub struct Use {
    pub fields: Vec<String>,
    /// The same, but only as far as the code spells them as `argument.a.b`.
    pub plain_fields: Vec<Member>,
    /// The method that is called on it, if that takes no arguments.
    pub getter: Option<String>,
    pub span: Span,
}

impl Use {
    /// The fields, with the getter taken for one more.
    pub fn path(&self) -> Vec<String> {
        self.fields.iter().chain(&self.getter).cloned().collect()
    }
}

/// Whether `name = something.method()` looks like a getter, as in `user_id = user.id()`.
pub fn is_named_after(name: &Ident, method: &str) -> bool {
    let (name, method) = (name.unraw().to_string(), method.trim_start_matches("get_"));
    name.contains(method) || method.starts_with(&name)
}

pub fn field_name(member: &Member) -> String {
    match member {
        Member::Named(name) => name.unraw().to_string(),
        Member::Unnamed(index) => index.index.to_string(),
    }
}

pub fn uses_in(code: &Expr, argument: &Ident) -> Vec<Use> {
    let mut finder = Finder { argument, is_shadowed: false, found: Vec::new() };
    finder.visit_expr(code);
    finder.found
}

/// The fields in `.a.b.method()`.
fn leading_fields(mut tokens: &[TokenTree]) -> Vec<Member> {
    let mut fields = Vec::new();
    while let [TokenTree::Punct(dot), name, rest @ ..] = tokens
        && dot.as_char() == '.'
        && let Ok(field) = syn::parse2(name.to_token_stream())
        && !rest.first().is_some_and(|next| next.to_string().starts_with(['(', ':']))
    {
        fields.push(field);
        tokens = rest;
    }
    fields
}

fn is_plain(expr: &Expr) -> bool {
    match expr {
        Expr::Field(field) => is_plain(&field.base),
        other => matches!(other, Expr::Path(_)),
    }
}

struct Finder<'a> {
    argument: &'a Ident,
    /// Whether another variable has the argument's name at this point.
    is_shadowed: bool,
    found: Vec<Use>,
}

impl Finder<'_> {
    /// `expr` as a use, if it is only the argument or a field of it.
    fn as_use(&self, expr: &Expr) -> Option<Use> {
        match expr {
            Expr::Path(path) if !self.is_shadowed && path.path.is_ident(self.argument) => {
                Some(Use {
                    fields: Vec::new(),
                    plain_fields: Vec::new(),
                    getter: None,
                    span: path.path.segments[0].ident.span(),
                })
            }
            Expr::Field(field) => {
                let mut found = self.as_use(&field.base)?;
                if is_plain(&field.base) {
                    found.plain_fields.push(field.member.clone());
                }
                found.fields.push(field_name(&field.member));
                Some(found)
            }
            Expr::Paren(syn::ExprParen { expr, .. })
            | Expr::Group(syn::ExprGroup { expr, .. })
            | Expr::Reference(syn::ExprReference { expr, .. })
            | Expr::Unary(syn::ExprUnary { expr, .. }) => self.as_use(expr),
            _ => None,
        }
    }

    /// Bindings that `visit` meets end with it.
    fn in_scope(&mut self, visit: impl FnOnce(&mut Self)) {
        let before = self.is_shadowed;
        visit(self);
        self.is_shadowed = before;
    }

    /// `let pattern = source;` reads only the fields that a struct's pattern names.
    fn destructure(&mut self, pattern: &Pat, source: Use) {
        match pattern {
            Pat::Wild(_) => {}
            Pat::Struct(pattern) => pattern.fields.iter().for_each(|field| {
                let fields = [source.fields.clone(), vec![field_name(&field.member)]].concat();
                let mut plain_fields = source.plain_fields.clone();
                // A longer path may be an enum's variant, whose fields have no such spelling.
                if pattern.path.segments.len() == 1 && plain_fields.len() == source.fields.len() {
                    plain_fields.push(field.member.clone());
                }
                self.destructure(
                    &field.pat,
                    Use { fields, plain_fields, getter: None, span: source.span },
                );
            }),
            _ => self.found.push(source),
        }
    }

    /// For the input of a macro that is not a list of expressions.
    fn scan(&mut self, tokens: TokenStream) {
        let tokens: Vec<TokenTree> = tokens.into_iter().collect();
        let is_dot = |token: &TokenTree| matches!(token, TokenTree::Punct(p) if p.as_char() == '.');
        let is_label = |after: &[TokenTree]| matches!(after, [TokenTree::Punct(p), ..] if p.as_char() == '=' && p.spacing() == Spacing::Alone);
        for (at, token) in tokens.iter().enumerate() {
            match token {
                TokenTree::Group(group) => self.scan(group.stream()),
                TokenTree::Ident(_) if at > 0 && is_dot(&tokens[at - 1]) => {}
                // As in `info!(user = %user.id)`.
                TokenTree::Ident(_) if is_label(&tokens[at + 1..]) => {}
                _ if !self.is_shadowed && mentions(&token.to_token_stream(), self.argument) => {
                    let pairs = tokens[at + 1..].as_chunks::<2>().0.iter();
                    let fields = pairs.take_while(|pair| is_dot(&pair[0]));
                    let fields = fields.map(|pair| pair[1].to_string()).collect();
                    let plain_fields = match token {
                        TokenTree::Ident(_) => leading_fields(&tokens[at + 1..]),
                        _ => Vec::new(),
                    };
                    self.found.push(Use { fields, plain_fields, getter: None, span: token.span() });
                }
                _ => {}
            }
        }
    }
}

impl Visit<'_> for Finder<'_> {
    fn visit_expr(&mut self, expr: &Expr) {
        match (self.as_use(expr), expr) {
            (Some(found), _) => self.found.push(found),
            (_, Expr::MethodCall(call)) if call.args.is_empty() => {
                match self.as_use(&call.receiver) {
                    Some(found) => {
                        self.found.push(Use { getter: Some(call.method.to_string()), ..found })
                    }
                    None => self.visit_expr(&call.receiver),
                }
            }
            (_, Expr::Closure(_) | Expr::While(_)) => {
                self.in_scope(|this| visit::visit_expr(this, expr));
            }
            (_, Expr::If(choice)) => {
                self.in_scope(|this| {
                    this.visit_expr(&choice.cond);
                    this.visit_block(&choice.then_branch);
                });
                choice.else_branch.iter().for_each(|(_, branch)| self.visit_expr(branch));
            }
            (_, Expr::ForLoop(each)) => self.in_scope(|this| {
                this.visit_expr(&each.expr);
                this.visit_pat(&each.pat);
                this.visit_block(&each.body);
            }),
            (_, Expr::Let(binding)) => {
                self.visit_expr(&binding.expr);
                self.visit_pat(&binding.pat);
            }
            _ => visit::visit_expr(self, expr),
        }
    }

    fn visit_block(&mut self, block: &syn::Block) {
        self.in_scope(|this| visit::visit_block(this, block));
    }

    fn visit_arm(&mut self, arm: &syn::Arm) {
        self.in_scope(|this| visit::visit_arm(this, arm));
    }

    fn visit_pat_ident(&mut self, binding: &syn::PatIdent) {
        self.is_shadowed |= binding.ident == *self.argument;
        visit::visit_pat_ident(self, binding);
    }

    fn visit_stmt(&mut self, statement: &Stmt) {
        let Stmt::Local(syn::Local { pat, init: Some(init), .. }) = statement else {
            return self.in_scope(|this| visit::visit_stmt(this, statement));
        };
        let rebinds = bound_names(pat).iter().any(|binding| binding.ident == *self.argument);
        match self.as_use(&init.expr) {
            // `#[async_trait]` starts with `let query = query;`.
            Some(source) if rebinds && source.fields.is_empty() && matches!(pat, Pat::Ident(_)) => {
                return;
            }
            Some(source) => self.destructure(pat, source),
            None => self.visit_expr(&init.expr),
        }
        init.diverge.iter().for_each(|(_, otherwise)| self.visit_expr(otherwise));
        self.is_shadowed |= rebinds;
    }

    fn visit_item_fn(&mut self, _: &syn::ItemFn) {}

    fn visit_item_impl(&mut self, _: &syn::ItemImpl) {}

    fn visit_item_trait(&mut self, _: &syn::ItemTrait) {}

    fn visit_macro(&mut self, call: &syn::Macro) {
        let Ok(inputs) = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated)
        else {
            return self.scan(call.tokens.clone());
        };
        for input in &inputs {
            match input {
                // A format string can name the argument.
                Expr::Lit(text) => self.scan(text.to_token_stream()),
                Expr::Assign(named) => self.visit_expr(&named.right),
                _ => self.visit_expr(input),
            }
        }
    }
}
