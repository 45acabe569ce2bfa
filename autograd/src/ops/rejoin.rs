//! Views that already lie side by side in one buffer, so that joining them copies nothing.

use ebbtide_device::Layout;

use crate::Tensor;

/// Whether the tensors are views of one buffer, which the dense `whole` fills, and each lies as the layout beside it.
pub(super) fn are_parts_of_one<'a>(parts: impl IntoIterator<Item = (&'a Tensor, Layout)>, whole: Layout) -> bool {
    let mut parts = parts.into_iter().peekable();
    let Some(&(first, _)) = parts.peek() else { return false };
    let fills = whole.shape.count() > 0 && first.value.bytes() == whole.shape.count() * first.view.dtype.size();
    fills
        && parts.all(|(part, layout)| {
            let lies_so = part.layout().matches(&layout) && part.layout().offset == layout.offset;
            lies_so && part.value.is(&first.value) && part.dtype() == first.dtype()
        })
}

/// The dense `whole`, off the tape, if all its `parts` are there and lie in one buffer as `layouts` say.
pub(super) fn rejoined(
    parts: &[Option<Tensor>],
    layouts: impl IntoIterator<Item = Layout>,
    whole: Layout,
) -> Option<Tensor> {
    let is_whole = parts.iter().all(Option::is_some) && are_parts_of_one(parts.iter().flatten().zip(layouts), whole);
    Some(parts.first()?.as_ref().filter(|_| is_whole)?.clone().with_layout(whole))
}
