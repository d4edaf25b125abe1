//! Exact nearest neighbours by the cosine, among more rows than memory holds.

use std::{cmp::Ordering, ops::Range, sync::Mutex};

use candle_core::Result;

use crate::{Kernels, Precision, cpu, profile, refuse};

/// A row, and the cosine of its angle to a query. That of a row or a query of zeros is 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Neighbor {
    /// The number that it was scanned under.
    pub row: u64,
    /// From -1 to 1, to rounding.
    pub cosine: f32,
}

/// For each of some queries, the nearest of the rows that have been scanned, on the CPU.
///
/// Its memory does not depend on the rows. Nor does its result depend on how they are cut, ordered
/// or shared among threads and searches: of two that are equally near, the lower number wins.
///
/// ```
/// let mut search = consort_ops::NeighborSearch::new(&[1.0, 0.0], 2, 1)?;
/// search.scan(&[(10, &[0.0, 1.0, 5.0, 1.0]), (20, &[-1.0, 0.0])])?;
/// assert_eq!(search.neighbors(0)[0].row, 11);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct NeighborSearch {
    /// Scaled to length 1.
    queries: Vec<f32>,
    features: usize,
    best: Best,
}

/// What is known of each query.
#[derive(Debug)]
pub(crate) struct Best {
    count: usize,
    found: Vec<Vec<Neighbor>>,
    barred: Vec<Range<u64>>,
    /// The cosine below which a row is of no interest.
    pub(crate) floors: Vec<f32>,
}

impl NeighborSearch {
    /// For the `count` nearest to each of `queries`, which are runs of `features` numbers.
    pub fn new(queries: &[f32], features: usize, count: usize) -> Result<Self> {
        if features.min(count) == 0 || !queries.len().is_multiple_of(features) {
            refuse!(
                "cannot find {count} neighbours for {} numbers in rows of {features}",
                queries.len()
            );
        }
        let mut queries = queries.to_vec();
        for query in queries.chunks_exact_mut(features) {
            let factor = over_length(query.iter().map(|it| it * it).sum());
            query.iter_mut().for_each(|it| *it *= factor);
        }
        let len = queries.len() / features;
        let (found, barred) = (vec![Vec::new(); len], vec![0..0; len]);
        Ok(Self {
            queries,
            features,
            best: Best { count, found, barred, floors: vec![f32::MIN; len] },
        })
    }

    /// Keeps `rows` from becoming neighbours of `queries`, in the place of any that were barred.
    pub fn bar(&mut self, queries: Range<usize>, rows: Range<u64>) {
        self.best.barred[queries].fill(rows);
    }

    /// Looks through runs of rows, each after the number of its first, on the current rayon pool.
    pub fn scan(&mut self, runs: &[(u64, &[f32])]) -> Result<()> {
        let Self { queries, features, best } = self;
        if let Some((_, run)) = runs.iter().find(|run| !run.1.len().is_multiple_of(*features)) {
            refuse!("{} numbers are no rows of {features}", run.len());
        }
        let rows = runs.iter().map(|run| run.1.len() / *features).sum();
        let _timer = profile::time_products("neighbours", &[rows, *features], rows * queries.len());
        if let Some(isa) = Precision::F32.scope(|| cpu::Isa::of(Kernels::current())) {
            cpu::neighbors::scan(isa, queries, *features, runs, &Mutex::new(best));
            return Ok(());
        }
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        for (row, values) in runs.iter().flat_map(|run| (run.0..).zip(run.1.chunks(*features))) {
            let factor = over_length(dot(values, values));
            for (query, own) in queries.chunks(*features).enumerate() {
                best.offer(query, Neighbor { row, cosine: dot(values, own) * factor });
            }
        }
        Ok(())
    }

    /// Takes in what another search, of other rows, has found for a query.
    pub fn offer(&mut self, query: usize, neighbour: Neighbor) {
        self.best.offer(query, neighbour);
    }

    /// Those of a query, the nearest first. They are fewer than were asked for if the rows were.
    pub fn neighbors(&self, query: usize) -> &[Neighbor] {
        &self.best.found[query]
    }
}

impl Best {
    pub(crate) fn offer(&mut self, query: usize, new: Neighbor) {
        let is_near = new.cosine.partial_cmp(&self.floors[query]).is_some_and(Ordering::is_ge);
        if is_near && !self.barred[query].contains(&new.row) {
            let found = &mut self.found[query];
            let place = found.partition_point(|it| (it.cosine, new.row) > (new.cosine, it.row));
            found.insert(place, new);
            found.truncate(self.count);
            self.floors[query] = found.get(self.count - 1).map_or(f32::MIN, |last| last.cosine);
        }
    }
}

pub(crate) fn over_length(sum_of_squares: f32) -> f32 {
    if sum_of_squares == 0.0 { 0.0 } else { sum_of_squares.sqrt().recip() }
}
