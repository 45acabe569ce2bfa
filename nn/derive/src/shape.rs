//! Reads which fields are modules, and under which names.

use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote};
use syn::{Attribute, Data, DeriveInput, Error, Fields, LitStr, Member, Result, Type, ext::IdentExt};

/// A struct, or one variant of an enum.
pub struct Shape<'a> {
    pub path: TokenStream,
    pub children: Vec<Child<'a>>,
}

/// A field that is a module.
pub struct Child<'a> {
    pub member: Member,
    pub binding: Ident,
    pub ty: &'a Type,
    /// Empty if it is flattened.
    pub name: String,
}

enum Role {
    Skip,
    Named(String),
}

impl<'a> Shape<'a> {
    pub fn all_of(input: &'a DeriveInput) -> Result<Vec<Self>> {
        refuse_options(&input.attrs)?;
        match &input.data {
            Data::Struct(data) => Ok(vec![Self::new(quote!(Self), &data.fields, false)?]),
            Data::Enum(data) => {
                let shapes = data.variants.iter().map(|variant| {
                    refuse_options(&variant.attrs)?;
                    let name = &variant.ident;
                    Self::new(quote!(Self::#name), &variant.fields, variant.fields.len() == 1)
                });
                shapes.collect()
            }
            Data::Union(_) => Err(Error::new_spanned(&input.ident, "Module is derived for structs and enums only")),
        }
    }

    fn new(path: TokenStream, fields: &'a Fields, flatten_unnamed: bool) -> Result<Self> {
        let mut children = Vec::<Child>::new();
        for (index, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
            let name = match (role(&field.attrs)?, &field.ident) {
                (Some(Role::Skip), _) => continue,
                (Some(Role::Named(name)), _) => name,
                (None, Some(ident)) => ident.unraw().to_string(),
                (None, None) if flatten_unnamed => String::new(),
                (None, None) => index.to_string(),
            };
            if !name.is_empty() && children.iter().any(|child| child.name == name) {
                return Err(Error::new_spanned(field, format!("two fields have the name `{name}`")));
            }
            children.push(Child { member, binding: format_ident!("__field_{index}"), ty: &field.ty, name });
        }
        Ok(Self { path, children })
    }
}

fn options(attributes: &[Attribute]) -> impl Iterator<Item = &Attribute> {
    attributes.iter().filter(|attribute| attribute.path().is_ident("module"))
}

fn refuse_options(attributes: &[Attribute]) -> Result<()> {
    options(attributes).next().map_or(Ok(()), |found| Err(Error::new_spanned(found, "#[module] belongs on a field")))
}

fn role(attributes: &[Attribute]) -> Result<Option<Role>> {
    let mut role = None;
    for attribute in options(attributes) {
        attribute.parse_nested_meta(|option| {
            let chosen = if option.path.is_ident("skip") {
                Role::Skip
            } else if option.path.is_ident("flatten") {
                Role::Named(String::new())
            } else if option.path.is_ident("name") {
                let name = option.value()?.parse::<LitStr>()?.value();
                if name.split('.').any(str::is_empty) {
                    return Err(option.error("a name, and each part between its dots, must not be empty"));
                }
                Role::Named(name)
            } else {
                return Err(option.error("expected `skip`, `flatten` or `name = \"…\"`"));
            };
            match role.replace(chosen) {
                Some(_) => Err(option.error("a field takes only one of `skip`, `flatten` and `name`")),
                None => Ok(()),
            }
        })?;
    }
    Ok(role)
}
