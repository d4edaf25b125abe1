//! Keys are independent, and plans do not depend on how they are split.

use std::collections::HashSet;

use consort_data::{Key, RandomSampler, Sampler};

use crate::assert_refused;

#[test]
fn every_address_has_its_own_value() {
    let mut values = HashSet::new();
    for (seed, step, slot) in (0..512).map(|i| (i / 64, i / 8 % 8, i as usize % 8)) {
        let key = Key::new(seed, step, slot);
        let (a, b) = (key.stage("a"), key.stage("b"));
        let zero_as_name = key.stage("\0\0\0\0\0\0\0\0");
        let nested = [a.stage("b"), b.stage("a"), key.stage("ab"), a.index(0)];
        for derived in [key, a, b, key.index(0), key.index(1), zero_as_name].iter().chain(&nested) {
            assert!(values.insert(derived.value()));
            assert_eq!((derived.step(), derived.slot()), (step, slot));
        }
    }
}

/// A change here would give every resumed run other examples.
#[test]
fn key_values_are_stable() {
    assert_eq!(Key::new(1, 2, 3).stage("crop").index(4).value(), 3_836_901_759_228_791_829);
}

#[test]
fn shares_add_up_to_one_global_batch_however_it_is_split() {
    let keys: Vec<_> = (0..10).map(|slot| Key::new(5, 3, slot)).collect();
    let fingerprint =
        |seed, micro, step| RandomSampler::new(seed, 10, micro).unwrap().plan(step).fingerprint();
    for micro in [1, 3, 10, 64] {
        assert_eq!(fingerprint(5, micro, 3), fingerprint(5, 2, 3));
        let plan = RandomSampler::new(5, 10, micro).unwrap().plan(3);
        for world_size in 1..6 {
            let shares = (0..world_size).flat_map(|rank| plan.share(rank, world_size));
            assert_eq!(shares.flatten().copied().collect::<Vec<_>>(), keys);
        }
    }
    assert_ne!(fingerprint(5, 2, 3), fingerprint(5, 2, 4));
    assert_ne!(fingerprint(5, 2, 3), fingerprint(6, 2, 3));
}

#[test]
fn the_first_ranks_take_what_is_left_over() {
    let plan = RandomSampler::new(0, 10, 3).unwrap().plan(1);
    let sizes = |rank| plan.share(rank, 3).iter().map(Vec::len).collect::<Vec<_>>();
    assert_eq!([0, 1, 2, 3].map(sizes), [vec![3, 3], vec![3], vec![1], vec![]]);
}

#[test]
fn empty_batches_are_refused() {
    assert_refused(RandomSampler::new(0, 0, 1), &["global batch size is 0"]);
    assert_refused(RandomSampler::new(0, 1, 0), &["micro-batch size is 0"]);
}
