//! Takes the place of `#[test]` in the guest tests, so that none can be written without a boot.

use proc_macro::{TokenStream, TokenTree};

/// `#[test(FOUR, TWO)]` has the function run in those boots of `boots.rs`.
#[proc_macro_attribute]
pub fn test(boots: TokenStream, mut function: TokenStream) -> TokenStream {
    let words = |tokens: TokenStream| {
        tokens.into_iter().filter_map(|token| match token {
            TokenTree::Ident(word) => Some(word.to_string()),
            _ => None,
        })
    };
    let boots: String = words(boots).map(|boot| format!("&crate::boots::{boot},")).collect();
    let addition = match words(function.clone()).skip_while(|word| word != "fn").nth(1) {
        Some(name) if !boots.is_empty() => format!(
            "inventory::submit!(crate::harness::Test {{
                module: module_path!(), name: {name:?}, line: line!(), boots: &[{boots}], body: {name},
            }});"
        ),
        _ => r#"compile_error!("no boot runs this test; name one of boots.rs, as in #[test(TWO)]");"#.to_owned(),
    };
    function.extend(addition.parse::<TokenStream>().expect("it is Rust"));
    function
}
