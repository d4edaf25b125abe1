//! CPU kernel that applies an [`UpdateRule`] in one pass over its tensors.

use std::ops::{Add, Div, Mul, Sub};

use candle_core::{Result, Tensor};

use super::{
    Isa,
    buffer::{modify, read},
    elementwise::TASK_LEN,
    isa::{MAX_LANES, vectorized},
};
use crate::tasks;
use crate::{Elements, UpdateRule, update::sealed::Sealed};

pub(crate) fn run<const CHANGED: usize, const READ: usize, const SUMS: usize>(
    isa: Isa,
    rule: &impl UpdateRule<CHANGED, READ, SUMS>,
    changed: [&Tensor; CHANGED],
    sources: [&Tensor; READ],
) -> Result<[f64; SUMS]> {
    let mut parts = Vec::new();
    read(sources, |sources| {
        modify_all(&changed, Vec::new(), &mut |mut rests| {
            let mut pieces = Vec::new();
            for block in super::blocks(rests[0].len(), TASK_LEN) {
                let changed = std::array::from_fn(|index| {
                    rests[index].split_off_mut(..block.len()).unwrap_or_default()
                });
                pieces.push((changed, sources.map(|source| &source[block.clone()])));
            }
            parts = tasks::map(pieces, |(changed, sources)| {
                vectorized!(isa, |_| run_block(rule, changed, sources))
            });
        })
    })??;
    Ok(std::array::from_fn(|term| parts.iter().map(|part: &[f64; SUMS]| part[term]).sum()))
}

/// Calls `work` with the mutable elements of all `tensors`. `held` collects the slices as the recursion locks them.
fn modify_all(
    tensors: &[&Tensor],
    held: Vec<&mut [f32]>,
    work: &mut dyn FnMut(Vec<&mut [f32]>),
) -> Result<()> {
    let Some((first, rest)) = tensors.split_first() else {
        work(held);
        return Ok(());
    };
    modify(first, |elements| {
        let mut held = held;
        held.push(elements);
        modify_all(rest, held, work)
    })
}

#[inline(always)]
fn run_block<const CHANGED: usize, const READ: usize, const SUMS: usize>(
    rule: &impl UpdateRule<CHANGED, READ, SUMS>,
    mut changed: [&mut [f32]; CHANGED],
    sources: [&[f32]; READ],
) -> [f64; SUMS] {
    let len = changed[0].len();
    let (mut sums, whole) = ([[0.0; MAX_LANES]; SUMS], len / MAX_LANES);
    for index in 0..whole {
        run_lanes(rule, &mut changed, &sources, &mut sums, index * MAX_LANES, MAX_LANES);
    }
    run_lanes(rule, &mut changed, &sources, &mut sums, whole * MAX_LANES, len % MAX_LANES);
    // Without `black_box`, the compiler would use narrower SIMD vectors in the loop above, to suit this final sum.
    std::hint::black_box(sums).map(|lanes| lanes.iter().sum())
}

#[inline(always)]
fn run_lanes<const CHANGED: usize, const READ: usize, const SUMS: usize>(
    rule: &impl UpdateRule<CHANGED, READ, SUMS>,
    changed: &mut [&mut [f32]; CHANGED],
    sources: &[&[f32]; READ],
    sums: &mut [[f64; MAX_LANES]; SUMS],
    start: usize,
    count: usize,
) {
    let (mut values, mut inputs) = ([Lanes::ZERO; CHANGED], [Lanes::ZERO; READ]);
    for index in 0..CHANGED {
        values[index].0[..count].copy_from_slice(&changed[index][start..][..count]);
    }
    for index in 0..READ {
        inputs[index].0[..count].copy_from_slice(&sources[index][start..][..count]);
    }
    let terms = rule.apply(&mut values, inputs);
    for index in 0..CHANGED {
        changed[index][start..][..count].copy_from_slice(&values[index].0[..count]);
    }
    for (sums, terms) in sums.iter_mut().zip(&terms) {
        for (sum, &term) in sums.iter_mut().zip(&terms.0[..count]) {
            *sum += f64::from(term);
        }
    }
}

/// As many elements as the widest vector holds.
#[derive(Clone, Copy)]
struct Lanes([f32; MAX_LANES]);

impl Lanes {
    const ZERO: Self = Self([0.0; MAX_LANES]);

    #[inline(always)]
    fn zip(mut self, other: Self, combine: impl Fn(f32, f32) -> f32) -> Self {
        for lane in 0..MAX_LANES {
            self.0[lane] = combine(self.0[lane], other.0[lane]);
        }
        self
    }
}

impl From<f64> for Lanes {
    #[inline(always)]
    fn from(value: f64) -> Self {
        Self([value as f32; MAX_LANES])
    }
}

macro_rules! lane_operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<T: Into<Lanes>> $trait<T> for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                self.zip(other.into(), f32::$method)
            }
        }
    )*};
}

lane_operators!(Add add, Sub sub, Mul mul, Div div);

impl Sealed for Lanes {}

impl Elements for Lanes {
    #[inline(always)]
    fn sqrt(self) -> Self {
        self.zip(self, |value, _| value.sqrt())
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.zip(self, |value, _| value.abs())
    }
}
