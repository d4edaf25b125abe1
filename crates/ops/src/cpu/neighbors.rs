//! CPU kernel for nearest neighbours: multiplies blocks of rows by all queries, and keeps each query's best cosines.

use std::sync::{Mutex, PoisonError};

use super::{
    Isa, even_blocks,
    isa::vectorized,
    lanes::{Lanes, each_vector, sum_vectors},
    matmul::{Packed, Rows, TASK_COLUMNS, TASK_ROWS},
    matrix::Matrix,
    prefetch::Upcoming,
};
use crate::neighbors::{Best, Neighbor, inverse_norm};
use crate::tasks;

pub(crate) fn scan(
    isa: Isa,
    queries: &[f32],
    features: usize,
    runs: &[(u64, &[f32])],
    best: &Mutex<&mut Best>,
) {
    let count = queries.len() / features;
    if count == 0 {
        return;
    }
    let queries = Matrix::new(queries, [count, features], features).transposed();
    let panels = even_blocks(count, TASK_COLUMNS, isa.tile_columns());
    let panels = tasks::map(panels, |range| {
        (Packed::new(isa, queries.block(0..features, range.clone())), range)
    });
    let blocks = Vec::from_iter(runs.iter().flat_map(|&(first, rows)| {
        (first..).step_by(TASK_ROWS).zip(rows.chunks(TASK_ROWS * features))
    }));
    let best = || best.lock().unwrap_or_else(PoisonError::into_inner);

    tasks::map(blocks.iter().enumerate(), |(index, &(first, values))| {
        let rows = Matrix::new(values, [values.len() / features, features], features);
        let mut factors = [0.0; TASK_ROWS];
        vectorized!(isa, |simd| for (row, factor) in values.chunks(features).zip(&mut factors) {
            *factor = inverse_norm(sum_vectors!(simd, features, |at| at.load(row) * at.load(row)));
        });
        let mut upcoming = Upcoming::default();
        if let Some((_, next)) = blocks.get(index + 1) {
            upcoming.add_runs(next.as_ptr(), [1, next.len()], 0);
        }
        for (panel, (packed, range)) in panels.iter().enumerate() {
            let lines = upcoming.share(panel, panels.len());
            let products = Rows::product(rows, packed, TASK_COLUMNS + 16, lines);
            let (floors, mut near) = (best().floors[range.clone()].to_vec(), Vec::new());
            vectorized!(isa, |simd| for (row, &factor) in
                factors[..rows.size()[0]].iter().enumerate()
            {
                let (products, mut excess) = (products.matrix().row(row), Lanes::of(simd, -1.0));
                each_vector!(simd, range.len(), |at| {
                    excess =
                        excess.max(at.within(at.load(products) * factor - at.load(&floors), -1.0));
                });
                if excess.largest() >= 0.0 {
                    for ((query, product), &floor) in range.clone().zip(products).zip(&floors) {
                        let neighbour =
                            Neighbor { row: first + row as u64, cosine: product * factor };
                        near.extend((neighbour.cosine >= floor).then_some((query, neighbour)));
                    }
                }
            });
            let mut best = best();
            near.into_iter().for_each(|(query, neighbour)| best.offer(query, neighbour));
        }
    });
}
