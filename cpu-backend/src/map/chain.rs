//! Elementwise ops, a block at a time: gather the arrays into cells, compute each term, scatter the results. So each op
//! has one loop, whatever the strides and dtypes.

use std::{array, ops::Range};

use bytemuck::{cast_slice, cast_slice_mut};
use ebbtide_device::{
    Array, DType, HostInput, HostOutput,
    kernels::{Chain, Map, MapOp, Source, Term, is_drawn},
};

use super::{
    BLOCK,
    cell::{InCell, as_floats, round},
    shares,
    walk::Walk,
};
use crate::{
    check::exactly_mut,
    number::{Number, with_number},
    parallel::{self, pieces},
};

pub fn map(kernel: &Map, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let [output] = exactly_mut(outputs);
    chain(&Chain::of(*kernel, inputs.iter().map(|input| input.dtype), output), inputs, outputs);
}

pub fn chain(chain: &Chain, inputs: &[HostInput], outputs: &mut [HostOutput]) {
    let written = Vec::from_iter(outputs.iter().map(|output| **output));
    chain.expect(&Vec::from_iter(inputs.iter().map(|input| **input)), &written);
    let (order, count, work) = (written[0].layout().order(), written[0].count(), chain.terms.len());
    let job = Job {
        chain,
        inputs: inputs.iter().map(|input| (input, Walk::new(&input.layout(), &order))).collect(),
        positions: chain.positions.iter().map(|layout| (layout.offset, Walk::new(layout, &order))).collect(),
        to: Walk::new(&written[0].layout(), &order),
        written: &written,
    };
    let mut rests = Vec::<&mut [u8]>::new();
    for output in outputs {
        rests.push(with_number!(output.dtype, T => cast_slice_mut(output.slice::<T>())));
    }
    let tasks = shares(&written[0], &job.to, work).map(|(positions, offsets)| {
        let own = rests.iter_mut().zip(&written).map(|(rest, output)| {
            rest.split_off_mut(..offsets.len() * output.dtype.size()).expect("an output's offsets lie within it")
        });
        (positions, offsets.start, Vec::from_iter(own))
    });
    parallel::for_each(tasks, count * work, |(positions, base, mut outputs)| job.run(positions, base, &mut outputs));
}

struct Job<'a> {
    chain: &'a Chain,
    inputs: Vec<(&'a HostInput<'a>, Walk)>,
    /// The first of each, and the way to the others.
    positions: Vec<(usize, Walk)>,
    to: Walk,
    written: &'a [Array],
}

impl Job<'_> {
    /// `outputs` begin at the offset `base`.
    fn run(&self, share: Range<usize>, base: usize, outputs: &mut [&mut [u8]]) {
        let most = BLOCK.min(share.len());
        let mut memory = vec![0; (self.chain.terms.len() + 3) * most];
        for block in pieces(share, BLOCK) {
            let (start, len) = (block.start, block.len());
            let (scratch, cells) = memory.split_at_mut(3 * len);
            let mut positions = self.positions.iter();
            for (index, term) in self.chain.terms.iter().enumerate() {
                let (earlier, own) = cells[..(index + 1) * len].split_at_mut(index * len);
                match term.source {
                    Source::Input(input) => {
                        let (input, from) = &self.inputs[input];
                        with_number!(term.dtype, T => from.gather((input.slice(), 0), start, own, T::to_cell));
                    }
                    Source::Output(output) => with_number!(term.dtype, T => {
                        self.to.gather((cast_slice(outputs[output]), base), start, own, T::to_cell);
                    }),
                    Source::Op(op, _) if op.is_positional() => {
                        let (first, walk) = positions.next().expect("each has its positions");
                        let offsets = &mut [0; BLOCK][..len];
                        walk.offsets(start, offsets);
                        own.iter_mut().zip(offsets).for_each(|(cell, offset)| *cell = at(op, first + *offset));
                    }
                    Source::Op(op, operands) => self.compute(term, op, operands, earlier, own, scratch),
                }
            }
            for ((&result, output), array) in self.chain.results.iter().zip(&mut *outputs).zip(self.written) {
                let cells = &cells[usize::from(result) * len..][..len];
                with_number!(array.dtype, T => self.to.scatter((cast_slice_mut(output), base), start, cells, T::from_cell));
            }
        }
    }

    fn compute(
        &self,
        term: &Term,
        op: MapOp,
        operands: [u8; 3],
        earlier: &[u32],
        own: &mut [u32],
        scratch: &mut [u32],
    ) {
        if let MapOp::Fill(value) = op {
            return own.fill(match term.dtype {
                DType::I32 => (value as i32).to_cell(),
                DType::U8 => (value as u8).to_cell(),
                float => with_number!(float, T => T::narrow(value as f32).to_cell()),
            });
        }
        // A formula ignores the operands past its own, so those repeat the first.
        let (len, arity) = (own.len(), op.arity());
        let terms: [_; 3] = array::from_fn(|operand| usize::from(operands[if operand < arity { operand } else { 0 }]));
        let (cells, dtypes) = (terms.map(|it| &earlier[it * len..][..len]), terms.map(|it| self.chain.terms[it].dtype));
        if op == MapOp::Copy && dtypes[0] == term.dtype {
            return own.copy_from_slice(cells[0]);
        }
        if self.chain.is_exact(term) {
            op.apply_exactly(cells.map(cast_slice), cast_slice_mut(own));
            return with_number!(term.dtype, T => own.iter_mut().for_each(|it| *it = T::from_cell(*it).to_cell()));
        }
        let mut floats = cells.map(cast_slice);
        for (operand, scratch) in scratch.chunks_exact_mut(len).enumerate().take(arity) {
            floats[operand] = as_floats(cells[operand], dtypes[operand], scratch);
        }
        match op {
            MapOp::Copy => own.copy_from_slice(cast_slice(floats[0])),
            _ => op.apply(floats, cast_slice_mut(own)),
        }
        round(own, term.dtype);
    }
}

/// A positional op's cell.
fn at(op: MapOp, position: usize) -> u32 {
    match op {
        MapOp::Count { start } => start.cast_unsigned().wrapping_add(position as u32),
        MapOp::Bernoulli { seed, probability } => is_drawn(seed, position as u64, probability).into(),
        _ => unreachable!("{op:?} reads no position"),
    }
}
