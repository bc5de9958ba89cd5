//! Makes the tasks that a loader spawns part of its load, so that it depends on what they read.
//!
//! It works on tokens, to reach into macros such as `join!`.

use darling::Error;
use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Expr, ExprPath, Ident, Path, Token};

const SPAWNS: [&str; 4] = ["spawn", "spawn_on", "spawn_local", "spawn_local_on"];

pub fn with_inheriting_spawns(tokens: TokenStream, support: &TokenStream) -> TokenStream {
    let mut rewritten: Vec<TokenTree> = Vec::new();
    for token in tokens {
        let TokenTree::Group(group) = token else {
            rewritten.push(token);
            continue;
        };
        let mut inside = with_inheriting_spawns(group.stream(), support);
        if group.delimiter() == Delimiter::Parenthesis {
            if ends_with_spawn(&rewritten) {
                inside = wrap_first_argument(inside, support);
            } else if let Some(inside_path) = spawn_as_a_value(&rewritten, &inside) {
                let future = inheriting(&quote!(__future), support);
                inside = quote!(|__future| #inside_path(#future));
            }
        }
        let mut new = Group::new(group.delimiter(), inside);
        new.set_span(group.span());
        // A rebuilt group points errors at the wrong place, so an unchanged one is kept.
        let is_same = new.to_string() == group.to_string();
        rewritten.push(if is_same { group } else { new }.into());
    }
    rewritten.into_iter().collect()
}

/// The error for a `JoinSet` that is filled with no `spawn` to rewrite, as by `collect`.
pub fn check_join_sets(body: &TokenStream) -> Option<Error> {
    let mut names = Vec::new();
    list_names(body.clone(), &mut names);
    let join_set = names.iter().find(|name| *name == "JoinSet")?;
    let is_handled = names.iter().any(|name| name == "inherit" || is_spawn(name));
    let message = "the value would not depend on what these tasks read; wrap each future in \
                   `cached_runtime::inherit`, or start it with `spawn`";
    (!is_handled).then(|| Error::custom(message).with_span(join_set))
}

fn list_names(tokens: TokenStream, names: &mut Vec<Ident>) {
    for token in tokens {
        match token {
            TokenTree::Ident(name) => names.push(name),
            TokenTree::Group(group) => list_names(group.stream(), names),
            _ => {}
        }
    }
}

fn is_spawn(name: &Ident) -> bool {
    SPAWNS.iter().any(|spawn| name == spawn)
}

fn ends_with_spawn(tokens: &[TokenTree]) -> bool {
    match tokens {
        [.., TokenTree::Ident(keyword), _] if keyword == "fn" => false,
        [.., TokenTree::Ident(name)] => is_spawn(name),
        // As in `spawn::<_>`.
        [.., TokenTree::Punct(last)] if last.as_char() == '>' => {
            let at =
                tokens.iter().rposition(|t| matches!(t, TokenTree::Ident(name) if is_spawn(name)));
            at.is_some_and(|at| {
                syn::parse2::<ExprPath>(tokens[at..].iter().cloned().collect()).is_ok()
            })
        }
        _ => false,
    }
}

/// The path in `.map(tokio::spawn)`.
fn spawn_as_a_value(before: &[TokenTree], inside: &TokenStream) -> Option<Path> {
    let paths = Punctuated::<Path, Token![,]>::parse_terminated.parse2(inside.clone()).ok()?;
    let is_mapped = matches!(before.last(), Some(TokenTree::Ident(method)) if method == "map");
    let path = paths.first().filter(|_| is_mapped && paths.len() == 1)?;
    is_spawn(&path.segments.last()?.ident).then(|| path.clone())
}

fn wrap_first_argument(tokens: TokenStream, support: &TokenStream) -> TokenStream {
    let Ok(mut arguments) = Punctuated::<Expr, Token![,]>::parse_terminated.parse2(tokens.clone())
    else {
        return tokens;
    };
    match arguments.first_mut() {
        // These are no tasks, and wrapping them would hide the parameter's type from the compiler.
        None | Some(Expr::Closure(_) | Expr::Reference(_) | Expr::Lit(_)) => return tokens,
        Some(Expr::MethodCall(call)) if call.method == "into" => return tokens,
        Some(first) => *first = Expr::Verbatim(inheriting(&first.to_token_stream(), support)),
    }
    arguments.into_token_stream()
}

/// The runtime leaves `argument` as it is unless it is a future. A `match` keeps its temporaries.
fn inheriting(argument: &TokenStream, support: &TokenStream) -> TokenStream {
    quote!(match (#argument,) {
        (__argument,) => (&&#support::probe::Probe::of(&__argument)).__inherits().inherit(__argument),
    })
}
