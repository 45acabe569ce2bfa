//! The CPU's collectives, over plain TCP. Rank 0 adds in the order of the ranks, and hands everyone the same result.

use std::{
    io::{self, Read, Write},
    ops::Range,
    sync::Arc,
};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use ebbtide_device::{DType, Error, HostInput, HostOutput, Kernel, Result};

use crate::control::Control;

/// Rank 0 holds this many elements of another rank's at a time.
const CHUNK: usize = 1 << 16;

/// Replaces some elements of its one output, `f32` or `i32`, with their sum over the ranks or else with rank 0's.
pub(crate) struct TcpCollective {
    pub control: Arc<Control>,
    pub elements: Range<usize>,
    pub sums: bool,
}

impl TcpCollective {
    fn exchange<T: Pod>(&self, values: &mut [T], add: impl Fn(T, T) -> T) -> io::Result<()> {
        let (values, connections) = (&mut values[self.elements.clone()], self.control.data_connections());
        if self.control.rank != 0 {
            let mut connection = &connections[0];
            if self.sums {
                connection.write_all(cast_slice(values))?;
            }
            return connection.read_exact(cast_slice_mut(values));
        }
        let mut theirs = vec![T::zeroed(); CHUNK.min(values.len())];
        for mut connection in connections.iter().filter(|_| self.sums) {
            for sums in values.chunks_mut(CHUNK) {
                connection.read_exact(cast_slice_mut(&mut theirs[..sums.len()]))?;
                sums.iter_mut().zip(&theirs).for_each(|(sum, &value)| *sum = add(*sum, value));
            }
        }
        connections.iter().try_for_each(|mut connection| connection.write_all(cast_slice(values)))
    }
}

impl Kernel for TcpCollective {
    fn name(&self) -> &'static str {
        "a collective"
    }

    fn cpu(&self, _: &[HostInput<'_>], outputs: &mut [HostOutput<'_>]) -> Result<()> {
        let outcome = match outputs[0].dtype {
            DType::I32 => self.exchange(outputs[0].slice(), i32::wrapping_add),
            _ => self.exchange(outputs[0].slice::<f32>(), |a, b| a + b),
        };
        outcome.map_err(|cause| Error::Driver(format!("a connection failed: {cause}")))
    }
}
