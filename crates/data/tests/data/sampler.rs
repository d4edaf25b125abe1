//! Keys are independent, and plans do not depend on how they are split.

use std::collections::HashSet;

use consort_data::{BucketSampler, FrameBudget, Key, PassSampler, Plan, RandomSampler, Sampler};

use crate::assert_refused;

#[test]
fn distinct_keys_have_distinct_values() {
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

/// A change here would give every resumed run different examples.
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
    let sizes = |rank| plan.share(rank, 3).into_iter().map(<[Key]>::len).collect::<Vec<_>>();
    assert_eq!([0, 1, 2, 3].map(sizes), [vec![3, 3], vec![3], vec![1], vec![]]);
}

#[test]
fn empty_batches_are_refused() {
    assert_refused(RandomSampler::new(0, 0, 1), &["global batch size is 0"]);
    assert_refused(RandomSampler::new(0, 1, 0), &["micro-batch size is 0"]);
}

fn items_of(batch: &[Key]) -> Vec<usize> {
    batch.iter().map(|key| key.stage("derived").item().unwrap()).collect()
}

fn batches_of(sampler: &dyn Sampler, steps: impl Iterator<Item = u64>) -> Vec<Vec<usize>> {
    let batches =
        |step| sampler.plan(step).share(0, 1).into_iter().map(items_of).collect::<Vec<_>>();
    steps.flat_map(batches).collect()
}

#[track_caller]
fn assert_visits_each_once(visited: &[usize], items: usize) {
    let mut visited = visited.to_vec();
    visited.sort_unstable();
    assert!(visited.into_iter().eq(0..items));
}

#[test]
fn each_pass_visits_each_item_once_in_its_own_order() {
    for items in [1, 2, 3, 16, 17, 100, 257] {
        let visits = |seed| {
            batches_of(&PassSampler::new(seed, items, 7, 3).unwrap(), 1..=items as u64).concat()
        };
        let both = [visits(4), visits(5)].concat();
        both.chunks(items).for_each(|pass| assert_visits_each_once(pass, items));
        // Neighbouring seeds share no order either, as they would with `seed + pass`.
        assert!(items < 16 || both.chunks(items).collect::<HashSet<_>>().len() == 14);
    }
}

#[test]
fn every_order_of_a_short_list_is_about_as_likely() {
    let mut counts = std::collections::HashMap::<_, u32>::new();
    for order in batches_of(&PassSampler::new(1, 4, 4, 4).unwrap(), 1..=24_000) {
        *counts.entry(order).or_default() += 1;
    }
    // Each of the 24 orders is expected 1,000 times, and 155 is five standard deviations.
    assert!(counts.len() == 24 && counts.values().all(|it| it.abs_diff(1000) < 155), "{counts:?}");
}

#[test]
fn a_pass_needs_no_memory_and_starts_anywhere() {
    let sampler = PassSampler::new(1, usize::MAX / 3, 64, 64).unwrap();
    let visited = batches_of(&sampler, [1, u64::MAX].into_iter()).concat();
    assert_eq!(visited.iter().collect::<HashSet<_>>().len(), 128);
}

/// A change here would give every resumed run different examples.
#[test]
fn pass_orders_are_stable() {
    assert_eq!(
        batches_of(&PassSampler::new(1, 10, 10, 10).unwrap(), 2..3),
        [[4, 1, 8, 5, 3, 7, 6, 0, 2, 9]]
    );
}

/// Lengths typical of speech clips: 1 to 30 s of mel frames, mostly short.
fn clip_lengths(count: usize) -> Vec<u64> {
    (0..count).map(|i| 94 + Key::new(8, 0, i).below(52).pow(2) + i as u64 % 100).collect()
}

fn padded_frames(batch: &[usize], lengths: &[u64]) -> u64 {
    batch.len() as u64 * batch.iter().map(|&item| lengths[item]).max().unwrap()
}

#[test]
fn buckets_keep_to_the_budget_and_visit_each_item_once() {
    let cases = [clip_lengths(3001), clip_lengths(40), vec![100; 1000], vec![0, 9000, 1], vec![5]];
    for lengths in cases {
        for (micro_batches, max_items) in [(1, usize::MAX), (8, 64), (6, 5)] {
            let mut budget = FrameBudget::new(9000, micro_batches);
            budget.max_items = max_items;
            let sampler = BucketSampler::new(2, &lengths, &budget).unwrap();
            let steps = sampler.steps_per_pass();
            for pass in 0..3 {
                let batches = batches_of(&sampler, pass * steps + 1..=(pass + 1) * steps);
                assert_visits_each_once(&batches.concat(), lengths.len());
                assert_eq!(batches.len(), lengths.len().min(steps as usize * micro_batches));
                assert!(batches.iter().all(|batch| batch.len() <= max_items));
                assert!(batches.iter().all(|batch| padded_frames(batch, &lengths) <= 9000));
            }
        }
    }
}

#[test]
fn buckets_pad_little_reshuffle_each_epoch_and_balance_ranks() {
    let lengths = clip_lengths(20_000);
    let sampler = BucketSampler::new(2, &lengths, &FrameBudget::new(38_400, 8)).unwrap();
    let steps = sampler.steps_per_pass();
    let [first, second] = [0, steps].map(|start| batches_of(&sampler, start + 1..=start + steps));
    let padded: u64 = first.iter().map(|batch| padded_frames(batch, &lengths)).sum();
    assert!(padded as f64 <= 1.05 * lengths.iter().sum::<u64>() as f64);
    let sets = |batches: Vec<Vec<usize>>| -> HashSet<_> {
        batches.into_iter().map(std::collections::BTreeSet::from_iter).collect()
    };
    assert!(sets(first).intersection(&sets(second)).count() < steps as usize);

    for world_size in [2, 4, 8] {
        let (mut slowest, mut total) = (0, 0);
        for plan in (1..=steps).map(|step| sampler.plan(step)) {
            let shares: Vec<_> = (0..world_size).map(|rank| plan.share(rank, world_size)).collect();
            assert_eq!(shares.concat(), plan.share(0, 1));
            let work = |share: &Vec<&[Key]>| {
                share.iter().map(|batch| padded_frames(&items_of(batch), &lengths)).sum::<u64>()
            };
            slowest += shares.iter().map(work).max().unwrap();
            total += shares.iter().map(work).sum::<u64>();
        }
        assert!((slowest * world_size as u64) as f64 <= 1.05 * total as f64, "{world_size} ranks");
    }
}

#[test]
fn micro_batches_are_assigned_to_ranks_by_cost() {
    let batch = |slot| vec![Key::new(0, 1, slot)];
    let plan = Plan::with_costs([6, 1, 2, 3].into_iter().enumerate().map(|(i, it)| (batch(i), it)));
    let slots = |rank| plan.share(rank, 2).iter().map(|keys| keys[0].slot()).collect::<Vec<_>>();
    assert_eq!([0, 1, 2].map(slots), [vec![0], vec![1, 2, 3], vec![]]);
}

#[test]
fn lists_that_cannot_be_visited_are_refused() {
    assert_refused(PassSampler::new(0, 0, 1, 1), &["items is 0"]);
    let sampler = |lengths, count| BucketSampler::new(0, lengths, &FrameBudget::new(10, count));
    assert_refused(sampler(&[3, 11], 1), &["budget is 10", "11 frames of item 1"]);
    assert_refused(sampler(&[], 1), &["items is 0"]);
    assert_refused(sampler(&[1], 0), &["micro-batches is 0"]);
}
