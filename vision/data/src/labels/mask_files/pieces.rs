//! The connected pieces of a mask. Pixels of one value that touch, even at a corner, are one piece.

use std::collections::BTreeMap;
use std::ops::Range;

const MAX_RUNS: usize = 1 << 25;
const MAX_PIECES: usize = 1 << 20;

pub(super) struct Pieces {
    pub(super) size: [usize; 2],
    /// Down each column in turn, as COCO's run lengths go.
    runs: Vec<Run>,
    /// In the order of their first runs.
    pieces: Vec<Piece>,
}

struct Run {
    x: u16,
    rows: Range<u16>,
    /// The index of an earlier run of its piece, or its own, until the pieces are numbered.
    piece: u32,
}

pub(super) struct Piece {
    pub(super) value: u64,
    pub(super) pixels: usize,
    pub(super) runs: usize,
    /// The squares of 2 by 2 pixels in it, of which a line has none.
    pub(super) squares: usize,
    /// `[x1, y1, x2, y2]`.
    pub(super) bbox: [u16; 4],
}

impl Piece {
    /// Whether its box holds the other's.
    pub(super) fn spans(&self, other: &Self) -> bool {
        (0..2).all(|axis| self.bbox[axis] <= other.bbox[axis] && other.bbox[axis + 2] <= self.bbox[axis + 2])
    }

    /// The pixels between their boxes.
    pub(super) fn gap(&self, other: &Self) -> usize {
        let along = |axis: usize| {
            self.bbox[axis].max(other.bbox[axis]).saturating_sub(self.bbox[axis + 2].min(other.bbox[axis + 2]))
        };
        along(0).max(along(1)).into()
    }
}

impl Pieces {
    /// Pixels whose `value` is 0 are in no piece.
    pub(super) fn find(size: [usize; 2], value: impl Fn(usize, usize) -> u64) -> Result<Self, String> {
        let past = || format!("it is past the limit of {MAX_PIECES} pieces and {MAX_RUNS} runs of pixels");
        // `notes` holds each run's value and squares. `left` is the first run of the last column that may still touch.
        let (mut runs, mut notes, mut left) = (Vec::<Run>::new(), Vec::<(u64, usize)>::new(), 0);
        for x in 0..size[0] {
            let (column, first) = (Vec::from_iter((0..size[1]).map(|y| value(x, y))), runs.len());
            let mut end = 0;
            for same in column.chunk_by(|a, b| a == b) {
                let rows = end..end + same.len() as u16;
                end = rows.end;
                if same[0] == 0 {
                    continue;
                }
                left += runs[left..first].iter().take_while(|other| other.rows.end < rows.start).count();
                let touching = runs[left..first].iter().take_while(|other| other.rows.start <= rows.end).count();
                let (own, mut squares) = (runs.len(), 0);
                runs.push(Run { x: x as u16, rows: rows.clone(), piece: own as u32 });
                for other in (left..left + touching).filter(|&other| notes[other].0 == same[0]) {
                    let shared = runs[other].rows.start.max(rows.start)..runs[other].rows.end.min(rows.end);
                    squares += shared.len().saturating_sub(1);
                    join(&mut runs, own, other);
                }
                notes.push((same[0], squares));
            }
            left = first;
            if runs.len() > MAX_RUNS {
                return Err(past());
            }
        }
        let mut pieces = Vec::new();
        for (at, (value, squares)) in notes.into_iter().enumerate() {
            let (earlier, Run { x, rows, .. }) = (runs[at].piece as usize, &runs[at]);
            let (bbox, pixels) = ([*x, rows.start, x + 1, rows.end], rows.len());
            if earlier == at {
                if pieces.len() == MAX_PIECES {
                    return Err(past());
                }
                runs[at].piece = pieces.len() as u32;
                pieces.push(Piece { value, pixels, runs: 1, squares, bbox });
            } else {
                runs[at].piece = runs[earlier].piece;
                let piece: &mut Piece = &mut pieces[runs[at].piece as usize];
                (piece.pixels, piece.runs, piece.squares) =
                    (piece.pixels + pixels, piece.runs + 1, piece.squares + squares);
                piece.bbox = [piece.bbox[0], piece.bbox[1].min(bbox[1]), bbox[2], piece.bbox[3].max(bbox[3])];
            }
        }
        Ok(Self { size, runs, pieces })
    }

    pub(super) fn all(&self) -> &[Piece] {
        &self.pieces
    }

    pub(super) fn by_value(&self) -> BTreeMap<u64, Vec<&Piece>> {
        let mut values = BTreeMap::<_, Vec<_>>::new();
        self.pieces.iter().for_each(|piece| values.entry(piece.value).or_default().push(piece));
        values
    }

    /// The values of the lone pixels that lie between those above and below them, and the number of all runs.
    pub(super) fn steps(&self) -> (Vec<u64>, usize) {
        let value = |run: &Run| self.pieces[run.piece as usize].value;
        let steps = self.runs.iter().enumerate().filter(|(_, run)| run.rows.len() == 1).filter_map(|(at, run)| {
            let touches = |other: &&Run| {
                other.x == run.x && (other.rows.end == run.rows.start || other.rows.start == run.rows.end)
            };
            let [above, below] =
                [at.wrapping_sub(1), at + 1].map(|at| self.runs.get(at).filter(touches).map_or(0, value));
            (above.min(below) < value(run) && value(run) < above.max(below)).then_some(value(run))
        });
        (steps.collect(), self.runs.len())
    }

    pub(super) fn has_background(&self) -> bool {
        self.pieces.iter().map(|piece| piece.pixels).sum::<usize>() < self.size[0] * self.size[1]
    }

    /// The value, x and y of each pixel that is in a piece.
    pub(super) fn pixels(&self) -> impl Iterator<Item = (u64, usize, usize)> {
        self.runs.iter().flat_map(|run| {
            let value = self.pieces[run.piece as usize].value;
            run.rows.clone().map(move |y| (value, run.x.into(), y.into()))
        })
    }

    /// The value and the run lengths of each object, by value. An object is a piece, or else all those of a value.
    pub(super) fn objects(&self, each_piece: bool) -> Vec<(u64, Vec<u32>)> {
        let [width, height] = self.size.map(|side| side as u32);
        let mut objects = BTreeMap::<_, (u32, Vec<u32>)>::new();
        for Run { x, rows, piece } in &self.runs {
            let key = (self.pieces[*piece as usize].value, each_piece.then_some(piece));
            let (end, counts) = objects.entry(key).or_default();
            let (start, length) = (u32::from(*x) * height + u32::from(rows.start), rows.len() as u32);
            counts.extend([start - *end, length]);
            *end = start + length;
        }
        let close = |(end, counts): (u32, Vec<u32>)| [&counts[..], &[width * height - end]].concat();
        objects.into_iter().map(|((value, _), object)| (value, close(object))).collect()
    }
}

/// Union-find, in which the root of a piece is its first run.
fn join(runs: &mut [Run], one: usize, other: usize) {
    let [one, other] = [one, other].map(|mut at| {
        while runs[at].piece as usize != at {
            runs[at].piece = runs[runs[at].piece as usize].piece;
            at = runs[at].piece as usize;
        }
        at
    });
    runs[one.max(other)].piece = one.min(other) as u32;
}
