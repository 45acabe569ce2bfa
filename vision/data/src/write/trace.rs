//! The borders of a mask's pieces and holes, along the edges of its pixels.

use std::collections::HashMap;

use crate::Mask;

const UP: [i64; 2] = [0, -1];
const DOWN: [i64; 2] = [0, 1];

/// The corners at which a border turns.
pub(super) type Border = Vec<[i64; 2]>;

/// For each piece, its outer border and then those of its holes. Pixels that meet at a corner are of one piece.
pub(super) fn trace(mask: &Mask) -> Vec<Vec<Border>> {
    let [_, top, _, height] = mask.window();
    let mut pieces = Vec::<Vec<Border>>::new();
    // The piece of each upright edge that has been walked, by its upper end.
    let mut walked = HashMap::new();
    for row in top..top + height {
        let columns = Vec::from_iter(mask.columns_in_row(row).map(|x| x as i64));
        for run in columns.chunk_by(|a, b| a + 1 == *b) {
            let (left, right, y) = (run[0], run[run.len() - 1] + 1, row as i64);
            // From the top, a piece is first met at a run's left end, and a hole at a run's right end.
            let piece = walked.get(&[left, y]).copied().unwrap_or(pieces.len());
            if piece == pieces.len() {
                pieces.push(vec![walk(mask, ([left, y + 1], UP), |edge| _ = walked.insert(edge, piece))]);
            }
            if !walked.contains_key(&[right, y]) {
                pieces[piece].push(walk(mask, ([right, y], DOWN), |edge| _ = walked.insert(edge, piece)));
            }
        }
    }
    pieces
}

/// Goes round from a corner and a heading, with the mask on its right.
fn walk(mask: &Mask, start: ([i64; 2], [i64; 2]), mut on_upright_edge: impl FnMut([i64; 2])) -> Border {
    let (mut border, ([mut x, mut y], [mut dx, mut dy])) = (Vec::new(), start);
    loop {
        if dx == 0 {
            on_upright_edge([x, y.min(y + dy)]);
        }
        (x, y) = (x + dx, y + dy);
        let holds_ahead = |[side_x, side_y]: [i64; 2]| {
            mask.get((x + (dx + side_x - 1) / 2) as usize, (y + (dy + side_y - 1) / 2) as usize)
        };
        let (left, right) = ([dy, -dx], [-dy, dx]);
        if holds_ahead(left) || !holds_ahead(right) {
            [dx, dy] = if holds_ahead(left) { left } else { right };
            border.push([x, y]);
        }
        if ([x, y], [dx, dy]) == start {
            return border;
        }
    }
}
