//! Runs of bits that need not start at a word.

/// `count` bits from bit `at` on: at least 1, and no more than 32 however many are asked for.
#[inline]
pub(super) fn read_bits(words: &[u32], at: usize, count: usize) -> u32 {
    let pair = u64::from(words[at / 32]) | u64::from(words.get(at / 32 + 1).copied().unwrap_or(0)) << 32;
    (pair >> (at % 32)) as u32 & u32::MAX >> (32 - count.min(32))
}

/// Sets the bits of `word` from bit `at` on.
#[inline]
pub(super) fn add_bits(words: &mut [u32], at: usize, word: u32) {
    let pair = u64::from(word) << (at % 32);
    words[at / 32] |= pair as u32;
    if pair >> 32 != 0 {
        words[at / 32 + 1] |= (pair >> 32) as u32;
    }
}

/// The first is the least significant.
#[inline]
pub(super) fn word_of(pixels: &[bool; 32]) -> u32 {
    // The product moves the low bit of each of eight bytes into the top byte.
    let byte =
        |eight: &[bool; 8]| (u64::from_le_bytes(eight.map(u8::from)).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u32;
    pixels.as_chunks().0.iter().rev().fold(0, |word, eight| word << 8 | byte(eight))
}
