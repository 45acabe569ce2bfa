//! A GPU has no instruction for integer division, so kernels multiply (Granlund and Montgomery 1994).

/// The kernels' `Divisor`: the value, a multiplier and a shift. An empty axis divides nothing, so 0 counts as 1.
pub(super) fn divisor(value: usize) -> [u64; 3] {
    let value = value.max(1) as u64;
    let shift = value.next_power_of_two().ilog2();
    let multiplier = (1_u128 << (63 + shift)).div_ceil(value.into());
    [value, multiplier as u64, shift.into()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quotient_is_exact_for_every_size_of_numerator() {
        let near_powers = (1..61).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]);
        for value in (1..300).chain(near_powers) {
            let [value, multiplier, shift] = divisor(value);
            let largest = i64::MAX as u64;
            let last_multiple = largest / value * value;
            for n in [0, value - 1, value, 3 * value - 1, 1 << 31, 1 << 32, last_multiple - 1, last_multiple, largest] {
                let quotient = (u128::from(2 * n) * u128::from(multiplier)) >> 64 >> shift;
                assert_eq!(quotient, u128::from(n / value), "{n} / {value}");
            }
            let largest = i32::MAX as u64;
            let last_multiple = largest / value * value;
            for n in [value - 1, value, last_multiple.saturating_sub(1), last_multiple, largest] {
                if value <= largest {
                    let multiplier = u32::try_from(multiplier.div_ceil(1 << 32)).unwrap();
                    assert_eq!((2 * n * u64::from(multiplier)) >> 32 >> shift, n / value, "{n} / {value} in 32 bits");
                }
            }
        }
    }
}
