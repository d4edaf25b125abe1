//! Clipping, Adam and the moving average in one pass.

use candle_core::{Result, Tensor};

use crate::{
    AdamMoments, AdamStep,
    cpu::adam::Terms,
    gpu::{
        Gpu,
        launch::{Fields, Grid, launch},
    },
};

pub(crate) fn update(
    gpu: Gpu,
    weight: &Tensor,
    moments: &AdamMoments,
    gradient: &Tensor,
    step: &AdamStep,
) -> Result<()> {
    let Terms { factor, pull, kept, shares, step_size, root_correction, epsilon, average_share } =
        Terms::of(step);
    let terms = [factor, pull, kept, shares[0], shares[1], step_size, root_correction, epsilon];
    let terms = terms.into_iter().fold(Fields::default(), Fields::float).float(average_share);
    let (first, second) = (moments.first.as_tensor(), moments.second.as_tensor());
    let average = step.average.map(|average| average.value.as_tensor());
    let grid = Grid::Elements(weight.elem_count());
    launch!(gpu, ADAM::adam(weight, first, second, gradient, average, &terms), grid)
}
