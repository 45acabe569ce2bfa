//! From each tile's detections to the photo's.
//!
//! A piece that does not reach its tile's core is dropped, since a neighbour sees more around it. So only objects on
//! the line between two cores are left twice. Their pieces are grouped, the surest pairs first. A group becomes the
//! piece whose tile sees all of it, or else is stitched together.

use std::collections::HashMap;

use rayon::prelude::*;

use super::grid::Tile;
use super::piece::{Piece, common};
use super::stitch::stitch;
use crate::Detection;
use crate::score::box_tree::{BoxTree, around, meet};

/// Each object's box in the scaled photo, and a detection that has the rest.
pub(super) fn merge(tiles: &[Tile], found: Vec<Vec<Detection>>) -> Vec<([f64; 4], Detection)> {
    let pieces = tiles.iter().zip(found).flat_map(|(tile, found)| found.into_iter().map(|one| Piece::new(tile, one)));
    let pieces: Vec<_> = pieces.filter(|piece| meet(piece.bbox, piece.tile.core)).collect();
    let owners = group(&pieces);
    let mut groups: Vec<Vec<Piece>> = pieces.iter().map(|_| Vec::new()).collect();
    pieces.into_iter().zip(owners).for_each(|(piece, owner)| groups[owner].push(piece));
    groups.into_par_iter().filter_map(unite).collect()
}

/// The pairs of pieces that look like one object, the surest first.
fn bonds(pieces: &[Piece]) -> Vec<(f64, [usize; 2])> {
    let tree = BoxTree::new(pieces.iter().map(Piece::reach));
    let later_bonds = |(at, piece): (usize, &Piece)| -> Vec<_> {
        let near = tree.near(piece.reach()).into_iter();
        let later = near.filter(|&other| other > at && pieces[other].tile.window != piece.tile.window);
        later.filter_map(|other| Some((piece.bond(&pieces[other])?, [at, other]))).collect()
    };
    let mut bonds: Vec<_> = pieces.par_iter().enumerate().flat_map_iter(later_bonds).collect();
    bonds.sort_by(|a, b| b.0.total_cmp(&a.0));
    bonds
}

/// For each piece, the index of one that stands for its group. What a tile tells apart stays apart.
fn group(pieces: &[Piece]) -> Vec<usize> {
    let mut owners = Vec::from_iter(0..pieces.len());
    let alone = |(at, piece): (usize, &Piece)| HashMap::from([(piece.tile.window, vec![at])]);
    let mut by_tile: Vec<_> = pieces.iter().enumerate().map(alone).collect();
    for (_, pair) in bonds(pieces) {
        let mut pair = pair.map(|at| owners[at]);
        pair.sort_by_key(|&owner| by_tile[owner].len());
        let [smaller, larger] = pair;
        let fits = |(tile, own): (_, &Vec<usize>)| {
            let mut others = by_tile[larger].get(tile).into_iter().flatten();
            others.all(|&other| own.iter().all(|&at| pieces[at].can_branch_with(&pieces[other])))
        };
        if smaller != larger && by_tile[smaller].iter().all(fits) {
            for (tile, moved) in std::mem::take(&mut by_tile[smaller]) {
                moved.iter().for_each(|&at| owners[at] = larger);
                by_tile[larger].entry(tile).or_default().extend(moved);
            }
        }
    }
    owners
}

fn unite(mut group: Vec<Piece>) -> Option<([f64; 4], Detection)> {
    let bbox = group.iter().map(|piece| piece.bbox).reduce(around)?;
    // Or else a seam would have the false alarms of both its tiles.
    if let [lone] = &group[..]
        && lone.is_seen_better_next_door()
    {
        return None;
    }
    group.sort_by(|a, b| b.detection.score.total_cmp(&a.detection.score));
    // A branch's tile may see the whole box, but its piece is not the whole object.
    let is_alone = |piece: &Piece| group.iter().filter(|other| other.tile.window == piece.tile.window).count() == 1;
    let sees_all = |piece: &Piece| common(piece.tile.view, bbox) == bbox && is_alone(piece);
    let whole = if group[0].is_cut() { group.iter().position(sees_all) } else { Some(0) };
    Some(match whole.map(|at| group.swap_remove(at)) {
        Some(piece) => (piece.bbox, piece.detection),
        None => (bbox, stitch(&group, bbox)),
    })
}
