//! One bit for each element, which says whether it is positive. Element `i` in memory has bit `i % 8` of byte `i / 8`.

/// Floats `x`, read as flat → their signs, `u8 [⌈count / 8⌉]`. A zero and a NaN are not positive.
#[derive(Clone, Copy, Debug)]
pub struct PackSigns;

/// Floats `dy`, read as flat, and signs → `dy` where its bit is set and 0 elsewhere, laid out like `dy`.
#[derive(Clone, Copy, Debug)]
pub struct ApplySigns {
    /// Whether `dy` is the output's present contents. It is then left out of the inputs.
    pub in_place: bool,
}

super::built_in!(PackSigns, "ReLU's signs");
super::built_in!(ApplySigns, "ReLU's gradient");
