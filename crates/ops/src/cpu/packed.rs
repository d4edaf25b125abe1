//! The CPU kernel of a linear layer whose weights were packed in advance, in `bfloat16` or 8 bits.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{
    Isa,
    bf16::paired,
    buffer::read,
    even_blocks,
    int8::{QuantizedColumns, QuantizedRows},
    matmul::{Packed, STRIP, TASK_COLUMNS},
    matrix::{Matrix, MatrixMut},
    tile::Store,
};
use crate::{Packing, Precision, tasks};

/// A layer's transposed weight, as panels of columns that each fit the L2 cache.
pub(crate) struct PackedWeight {
    /// The instruction set that the panels are laid out for.
    isa: Isa,
    pub(super) columns: Vec<Range<usize>>,
    panels: Panels,
}

enum Panels {
    Bf16(Vec<Packed>),
    Int8(Vec<QuantizedColumns>),
}

impl PackedWeight {
    pub(crate) fn new(isa: Isa, packing: Packing, weight: &Tensor) -> Result<Self> {
        let ((outputs, inputs), isa) = (weight.dims2()?, Isa { precision: Precision::Bf16, ..isa });
        let columns = even_blocks(outputs, TASK_COLUMNS, STRIP);
        let panels = read([weight], |[weight]| {
            let weight = Matrix::new(weight, [outputs, inputs], inputs);
            let rows = columns.iter().map(|range| weight.block(range.clone(), 0..inputs));
            match packing {
                Packing::Bf16 => {
                    Panels::Bf16(tasks::map(rows, |rows| Packed::new(isa, rows.transposed())))
                }
                Packing::Int8 => {
                    Panels::Int8(tasks::map(rows, |rows| QuantizedColumns::new(isa, rows)))
                }
            }
        })?;
        Ok(Self { isa, columns, panels })
    }

    /// Stores the product of `left` with some `panels` in `result`, which starts at the first one's columns.
    /// `finish` gets each panel's first column and its block of the result, while that is in cache.
    pub(super) fn multiply(
        &self,
        left: Matrix,
        panels: Range<usize>,
        mut result: MatrixMut,
        finish: impl Fn(usize, MatrixMut),
    ) {
        let first = self.columns[panels.start].start;
        let mut each_panel = |multiply: &dyn Fn(usize, MatrixMut)| {
            for panel in panels.clone() {
                let Range { start, end } = self.columns[panel];
                multiply(panel, result.columns(start - first..end - first));
                finish(start, result.columns(start - first..end - first));
            }
        };
        match &self.panels {
            Panels::Bf16(packed) => paired(self.isa, left, |pairs| {
                each_panel(&|panel, result| {
                    packed[panel].by_tiles(pairs, result, Store::Overwrite, &[])
                });
            }),
            Panels::Int8(packed) => {
                let rows = QuantizedRows::new(self.isa, left);
                each_panel(&|panel, result| packed[panel].multiply(&rows, result));
            }
        }
    }
}
