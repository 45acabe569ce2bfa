//! `#[derive(Module)]`. Use it through `ebbtide` or `ebbtide-nn`.

mod shape;

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Ident, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use shape::{Child, Shape};
use syn::{DeriveInput, parse_macro_input, parse_quote, spanned::Spanned};

/// Implements `Module` for a struct or an enum whose fields are modules.
///
/// A field's parameters go under its name, or under its index in a tuple. An enum's variant adds no name, and neither
/// does the only field of a tuple variant.
///
/// | on a field | effect |
/// |---|---|
/// | `#[module(skip)]` | It is no module, and is left alone |
/// | `#[module(name = "conv.0.0")]` | Its parameters go under this name, which may hold dots |
/// | `#[module(flatten)]` | Its parameters go under no name of their own |
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    expand(&parse_macro_input!(input)).unwrap_or_else(syn::Error::into_compile_error).into()
}

fn expand(input: &DeriveInput) -> syn::Result<TokenStream> {
    let (shapes, nn, name) = (Shape::all_of(input)?, path_to_nn(), &input.ident);

    let mut generics = input.generics.clone();
    let parameters: Vec<_> = input.generics.type_params().map(|parameter| parameter.ident.clone()).collect();
    for Child { ty, .. } in shapes.iter().flat_map(|shape| &shape.children) {
        // A bound on a recursive field would send the compiler in circles.
        let is_recursive = mentions(ty.to_token_stream(), &[name.clone(), format_ident!("Self")]);
        if mentions(ty.to_token_stream(), &parameters) && !is_recursive {
            generics.make_where_clause().predicates.push(parse_quote!(#ty: #nn::Module));
        }
    }
    let (impl_generics, type_generics, where_clause) = generics.split_for_impl();

    // Each call has the span of its field's type, so that is where a field that is no module is reported.
    let (visitor, training) = (format_ident!("__visitor"), format_ident!("__training"));
    let visit = match_self(
        &shapes,
        &quote!(ref),
        |Child { binding, ty, name, .. }| quote_spanned!(ty.span()=> #visitor.child::<#ty>(#name, #binding);),
    );
    let set_training = match_self(
        &shapes,
        &quote!(ref mut),
        |Child { binding, ty, .. }| quote_spanned!(ty.span()=> <#ty as #nn::Module>::set_training(#binding, #training);),
    );
    Ok(quote! {
        #[automatically_derived]
        impl #impl_generics #nn::Module for #name #type_generics #where_clause {
            fn visit(&self, #visitor: &mut #nn::Visitor<'_>) { #visit }
            fn set_training(&mut self, #training: bool) { #set_training }
        }
    })
}

/// Runs a statement for each child of whichever shape `self` has.
fn match_self(shapes: &[Shape], borrow: &TokenStream, statement: impl Fn(&Child) -> TokenStream) -> TokenStream {
    let arms = shapes.iter().map(|Shape { path, children }| {
        let fields = children.iter().map(|Child { member, binding, .. }| quote!(#member: #borrow #binding));
        let statements = children.iter().map(&statement);
        quote!(#path { #(#fields,)* .. } => { #(#statements)* })
    });
    quote!(match *self { #(#arms)* })
}

/// The user's crate depends on `ebbtide-nn` or on `ebbtide`, and may have renamed either.
fn path_to_nn() -> TokenStream {
    let find = |package: &str| match crate_name(package).ok()? {
        FoundCrate::Name(name) => Some(format_ident!("{name}")),
        FoundCrate::Itself => Some(format_ident!("{}", package.replace('-', "_"))),
    };
    if let Some(nn) = find("ebbtide-nn") {
        return quote!(::#nn);
    }
    let root = find("ebbtide").unwrap_or_else(|| format_ident!("ebbtide"));
    quote!(::#root::nn)
}

fn mentions(tokens: TokenStream, names: &[Ident]) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => names.contains(&ident),
        TokenTree::Group(group) => mentions(group.stream(), names),
        _ => false,
    })
}
