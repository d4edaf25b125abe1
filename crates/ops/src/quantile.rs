//! Quantiles of grouped rows: the thresholds above which masked losses ignore errors.

use candle_core::{DType, Result, Tensor};

use crate::tasks;
use crate::{
    gpu::{self, Family, Gpu},
    profile, refuse,
};

/// Where a quantile lies among a group's sorted values: `share` of the way from `low` to `high`.
pub(crate) struct Position {
    pub(crate) low: usize,
    pub(crate) high: usize,
    pub(crate) share: f32,
}

/// Splits `values` into equal rows, where row `i` belongs to group `group_of[i]`, and returns a limit for each row:
/// the linearly interpolated `quantile` of all the values in the row's group. The limit is infinite if the row has
/// no group, or if none of the group's values is below the quantile.
pub fn quantile_limits(
    values: &Tensor,
    group_of: &[Option<usize>],
    quantile: f64,
) -> Result<Tensor> {
    let (rows, count) = (group_of.len(), values.elem_count());
    if count == 0 || !count.is_multiple_of(rows) || group_of.iter().flatten().any(|&it| it >= rows)
    {
        refuse!(
            "quantile_limits: {:?} must split into {rows} rows, with groups below {rows}",
            values.dims()
        );
    }
    let (_timer, width) = (profile::time("quantile", values.dims()), count / rows);
    let groups = group_of.iter().flatten().max().map_or(0, |last| last + 1);
    let position = |group: usize| {
        let members = group_of.iter().filter(|&&id| id == Some(group)).count();
        let last = (members * width).saturating_sub(1);
        let place = quantile.clamp(0.0, 1.0) * last as f64;
        Position {
            low: place as usize,
            high: last.min(place as usize + 1),
            share: place.fract() as f32,
        }
    };
    let positions = Vec::from_iter((0..groups).map(position));
    if let Some(gpu) = Gpu::of(Family::Quantile, &[values])?.filter(|_| groups > 0) {
        return gpu::ops::quantile::limits(gpu, values, group_of, &positions);
    }

    let numbers = values.detach().flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
    let limit_of = |(group, position): (usize, &Position)| {
        let members = numbers.chunks(width).zip(group_of).filter(|(_, id)| **id == Some(group));
        limit(Vec::from_iter(members.map(|(row, _)| row)).concat(), position)
    };
    let limits = tasks::map(positions.iter().enumerate(), limit_of);
    let by_row = group_of.iter().map(|group| group.map_or(f32::INFINITY, |group| limits[group]));
    Tensor::from_iter(by_row, values.device())?.to_dtype(values.dtype())
}

fn limit(mut values: Vec<f32>, position: &Position) -> f32 {
    if values.is_empty() {
        return f32::INFINITY;
    }
    let (_, &mut low, above) = values.select_nth_unstable_by(position.low, f32::total_cmp);
    let high = above.iter().copied().min_by(f32::total_cmp).unwrap_or(low);
    let limit = low + (high - low) * position.share;
    if values.iter().any(|&value| value < limit) { limit } else { f32::INFINITY }
}
