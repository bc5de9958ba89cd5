//! `key!`

use darling::Error;
use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::{ParseStream, Parser};
use syn::{LitStr, Path, Token};

use crate::template::Template;
use crate::tokens::support_path;

pub fn expand(input: TokenStream) -> darling::Result<TokenStream> {
    let (literal, runtime) = parse.parse2(input)?;
    let mut errors = Error::accumulator();
    let template = Template::parse(&literal, &mut errors);
    // The variables are unknown here. In a template that has no placeholder, any name is suspect.
    let is_suspect =
        |name: &str| template.placeholders.is_empty() && name.starts_with(char::is_lowercase);
    template.reject_foreign_syntax(is_suspect, &mut errors);
    errors.finish()?;
    let support = support_path(runtime.as_ref());
    let key = template.render(&support, |placeholder| {
        let value = if placeholder.is_type() {
            placeholder.type_name(&support)
        } else {
            placeholder.value(&placeholder.root)
        };
        quote!(.part(#value))
    });
    let pattern = template.pattern();
    Ok(quote!({
        #support::submit!(#support::Named(#pattern));
        #key
    }))
}

fn parse(input: ParseStream<'_>) -> syn::Result<(LitStr, Option<Path>)> {
    let literal = input.parse()?;
    if input.parse::<Option<Token![,]>>()?.is_none() || input.is_empty() {
        return Ok((literal, None));
    }
    if input.parse::<Option<Token![crate]>>()?.is_none() {
        return Err(input.error("`key!` takes no arguments; name the variable in the template, as in `key!(\"product:<id>\")`"));
    }
    input.parse::<Token![=]>()?;
    Ok((literal, Some(input.parse()?)))
}
