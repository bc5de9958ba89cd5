//! `#[two_level_cached]`

mod batch;
mod check;
mod coverage;
mod expand;
mod options;
mod reload;

use darling::Error;
use proc_macro2::TokenStream;

use crate::function::Function;
use crate::scope::Scope;
use crate::template::Template;
use crate::tokens::support_path;
use options::Options;

/// Everything that the attribute says, parsed.
struct Cached<'a> {
    options: &'a Options,
    function: &'a Function,
    scope: Scope<'a>,
    key: Template,
    dependencies: Vec<Template>,
}

pub fn expand(options: TokenStream, item: TokenStream) -> darling::Result<TokenStream> {
    let mut errors = Error::accumulator();
    let function = errors.handle(Function::parse(item, "two_level_cached"));
    let options = Options::parse(options, &mut errors);
    let (Some(function), Some(options), Some(key)) =
        (&function, &options, options.as_ref().and_then(|o| o.key.get()))
    else {
        return errors.finish_with(TokenStream::new());
    };
    let support = support_path(options.runtime.get());
    let cached = Cached {
        options,
        function,
        scope: Scope { function, with: options.with.items(), result: None, support: &support },
        key: Template::parse(key, &mut errors),
        dependencies: options
            .depends_on
            .items()
            .iter()
            .map(|name| Template::parse(name, &mut errors))
            .collect(),
    };
    cached.check(&mut errors);
    errors.finish()?;
    Ok(cached.expand())
}
