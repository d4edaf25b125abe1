//! CPU kernel that fuses gradient scaling, the Adam step and the weight EMA into one pass over memory.

use candle_core::{Result, Tensor};

use super::{
    Isa,
    buffer::{modify, read},
    elementwise::TASK_LEN,
    isa::vectorized,
};
use crate::tasks;
use crate::{AdamMoments, AdamStep};

pub(crate) fn update(
    isa: Isa,
    weight: &Tensor,
    moments: &AdamMoments,
    gradient: &Tensor,
    step: &AdamStep,
) -> Result<()> {
    let terms = Terms::of(step);
    let run = |changed: [&mut [f32]; 3], average: &mut [f32]| {
        read([gradient], |[gradient]| {
            let [weight, first, second] = changed.map(|data| data.chunks_mut(TASK_LEN));
            let blocks = weight.zip(gradient.chunks(TASK_LEN)).zip(first.zip(second));
            let averages =
                average.chunks_mut(TASK_LEN).chain(std::iter::repeat_with(Default::default));
            tasks::map(blocks.zip(averages), |(((weight, gradient), (first, second)), average)| {
                vectorized!(isa, |_| {
                    advance(weight, first, second, gradient, terms);
                    // Update the EMA now, while this block of weights is still in cache.
                    for (average, &weight) in average.iter_mut().zip(&*weight) {
                        *average += (weight - *average) * terms.average_share;
                    }
                })
            });
        })
    };
    modify(weight, |weight| {
        modify(&moments.first, |first| {
            modify(&moments.second, |second| match step.average {
                Some(average) => modify(average.value, |ema| run([weight, first, second], ema)),
                None => run([weight, first, second], &mut []),
            })
        })
    })
}

/// The constants of one Adam step. Weight decay adds `pull * weight` to the gradient, and scales the weight by `kept`.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) factor: f32,
    pub(crate) pull: f32,
    pub(crate) kept: f32,
    pub(crate) shares: [f32; 2],
    pub(crate) step_size: f32,
    pub(crate) root_correction: f32,
    pub(crate) epsilon: f32,
    pub(crate) average_share: f32,
}

impl Terms {
    pub(crate) fn of(step: &AdamStep) -> Self {
        let ((pull, kept), corrections) = (step.decay_terms(), step.corrections());
        Self {
            factor: step.gradient_factor as f32,
            pull: pull as f32,
            kept: kept as f32,
            shares: step.betas.map(|beta| (1.0 - beta) as f32),
            step_size: (step.lr / corrections[0]) as f32,
            root_correction: corrections[1].sqrt().recip() as f32,
            epsilon: step.epsilon as f32,
            average_share: step.average.map_or(0.0, |average| average.share as f32),
        }
    }
}

#[inline(always)]
fn advance(
    weight: &mut [f32],
    first: &mut [f32],
    second: &mut [f32],
    gradient: &[f32],
    Terms { factor, pull, kept, shares, step_size, root_correction, epsilon, .. }: Terms,
) {
    for (((w, m), v), &g) in weight.iter_mut().zip(first).zip(second).zip(gradient) {
        let g = g * factor + pull * *w;
        *m += shares[0] * (g - *m);
        *v += shares[1] * (g * g - *v);
        *w = kept * *w - step_size * *m / (v.sqrt() * root_correction + epsilon);
    }
}
