use ebbtide_device::kernels::random_bits;

const BUCKETS: usize = 32;

/// Adds each value, with a random sign, to one of 32 random buckets. Every value counts, and the distance between two
/// sketches estimates the distance between the whole arrays to about an eighth.
pub fn sketch(values: &[f32]) -> [f32; BUCKETS] {
    let mut sums = [0.0; BUCKETS];
    for (&value, index) in values.iter().zip(0..) {
        let bits = random_bits(0, index);
        sums[bits as usize % BUCKETS] += f64::from(value) * [1.0, -1.0][(bits >> 63) as usize];
    }
    sums.map(|sum| sum as f32)
}
