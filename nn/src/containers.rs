//! Containers of modules are modules. Where they hold several, each is named by its position.
//!
//! A `&mut M` is none: through one, `Module::save` would silently win over a model's own `save`.

use crate::{Module, Visitor};

impl<M: Module> Module for [M] {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.iter().enumerate().for_each(|(index, child)| visitor.child(&index.to_string(), child));
    }

    fn set_training(&mut self, training: bool) {
        self.iter_mut().for_each(|child| child.set_training(training));
    }
}

impl<M: Module, const N: usize> Module for [M; N] {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self[..].visit(visitor);
    }

    fn set_training(&mut self, training: bool) {
        self[..].set_training(training);
    }
}

impl<M: Module> Module for Vec<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self[..].visit(visitor);
    }

    fn set_training(&mut self, training: bool) {
        self[..].set_training(training);
    }
}

impl<M: Module> Module for Option<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.iter().for_each(|child| child.visit(visitor));
    }

    fn set_training(&mut self, training: bool) {
        self.as_mut_slice().set_training(training);
    }
}

impl<M: Module + ?Sized> Module for Box<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        M::visit(self, visitor);
    }

    fn set_training(&mut self, training: bool) {
        M::set_training(self, training);
    }
}

macro_rules! tuples {
    ($(($($position:tt: $module:ident),*);)*) => {$(
        impl<$($module: Module),*> Module for ($($module,)*) {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                $(visitor.child(stringify!($position), &self.$position);)*
            }

            fn set_training(&mut self, training: bool) {
                $(self.$position.set_training(training);)*
            }
        }
    )*};
}
tuples! {
    (0: A, 1: B);
    (0: A, 1: B, 2: C);
    (0: A, 1: B, 2: C, 3: D);
    (0: A, 1: B, 2: C, 3: D, 4: E);
    (0: A, 1: B, 2: C, 3: D, 4: E, 5: F);
}
