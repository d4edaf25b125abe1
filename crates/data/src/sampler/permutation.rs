//! A shuffle that is computed for one place at a time, and never stored.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Key;

/// Four would do for long lists, but short ones need more to come near a uniform shuffle.
const ROUNDS: u64 = 12;

/// The source of every shuffle in pass number `pass`.
pub(super) fn pass_key(seed: u64, pass: u64) -> Key {
    Key::new(seed, pass, 0).stage("pass")
}

/// What stands at `place` in the order of `0..len` that `key` chooses. `place` is below `len`.
///
/// A Feistel network shuffles the next power of four. Applying it until the result is below `len`
/// keeps it one to one, and takes at most four turns on average in all but the shortest lists.
pub(super) fn permute(key: Key, len: usize, place: usize) -> usize {
    let half_bits = (usize::BITS - (len - 1).leading_zeros()).div_ceil(2).max(2);
    let mask = (1_u64 << half_bits) - 1;
    let mut value = place as u64;
    loop {
        let (mut left, mut right) = (value >> half_bits, value & mask);
        for round in 0..ROUNDS {
            let noise = xxh3_64_with_seed(&(right * ROUNDS + round).to_le_bytes(), key.value());
            (left, right) = (right, left.wrapping_add(noise) & mask);
        }
        value = (left << half_bits) | right;
        if value < len as u64 {
            return value as usize;
        }
    }
}
