//! Makes the tasks that a loader spawns part of its load, so that it depends on what they read.
//!
//! It works on tokens, to reach into macros such as `join!`.

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Expr, Token};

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
            } else if is_tokios_spawn(&inside) {
                // As in `.map(tokio::spawn)`.
                let future = inheriting(&quote!(__future), support);
                inside = quote!(|__future| #inside(#future));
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

fn ends_with_spawn(tokens: &[TokenTree]) -> bool {
    match tokens {
        [.., TokenTree::Ident(keyword), _] if keyword == "fn" => false,
        [.., TokenTree::Ident(name)] => SPAWNS.iter().any(|spawn| name == spawn),
        _ => false,
    }
}

fn is_tokios_spawn(tokens: &TokenStream) -> bool {
    let path = tokens.to_string().replace(' ', "");
    ["tokio::spawn", "tokio::task::spawn", "task::spawn"].contains(&path.trim_start_matches("::"))
}

/// A closure goes to a thread, and wrapping it would hide its signature from the compiler.
fn wrap_first_argument(tokens: TokenStream, support: &TokenStream) -> TokenStream {
    let Ok(mut arguments) = Punctuated::<Expr, Token![,]>::parse_terminated.parse2(tokens.clone())
    else {
        return tokens;
    };
    match arguments.first_mut() {
        None | Some(Expr::Closure(_)) => return tokens,
        Some(first) => *first = Expr::Verbatim(inheriting(&first.to_token_stream(), support)),
    }
    arguments.into_token_stream()
}

/// The runtime leaves `argument` as it is unless it is a future.
fn inheriting(argument: &TokenStream, support: &TokenStream) -> TokenStream {
    quote!({
        use #support::probe::MayInherit as _;
        let __argument = #argument;
        (&&#support::probe::Probe::of(&__argument)).__inherits().inherit(__argument)
    })
}
