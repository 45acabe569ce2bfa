//! Lookups of single elements. Their arrays have any strides and alignment, and one shape, but for the table's `axis`.
//! An element's *place* is its own position, with its `i32` index along `axis`.

/// `table` of any dtype, `indices` → the table's element at each place, or 0 for an index outside the axis.
#[derive(Clone, Copy, Debug)]
pub struct Gather {
    pub axis: usize,
}

/// `values`, `indices` → adds each value to the output table at its place. An index outside the axis adds nothing.
/// Both hold floats, or both `i32`. Each addition is rounded to the table's dtype, and on a GPU they come in any order.
#[derive(Clone, Copy, Debug)]
pub struct ScatterAdd {
    pub axis: usize,
}

/// The table with the shape of `indices`, as if each index were 0. Panics unless the two suit each other.
pub fn at_index_zero(table: &crate::Array, indices: &crate::Array, axis: usize) -> crate::Array {
    let mut first = *table;
    (first.shape[axis], first.strides[axis]) = (indices.shape[axis], 0);
    assert!(first.shape == indices.shape && indices.dtype == crate::DType::I32, "{indices:?} cannot index {table:?}");
    first
}

super::built_in!(Gather, "gather");
super::built_in!(ScatterAdd, "scatter_add");
