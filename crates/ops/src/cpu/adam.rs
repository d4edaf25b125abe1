//! Adam in one pass over a weight, its moments and its gradient.

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::{
    Isa,
    buffer::{modify, read},
    elementwise::TASK_LEN,
    isa::vectorized,
};
use crate::{AdamMoments, AdamStep, refuse};

pub(crate) fn update(
    isa: Isa,
    weight: &Tensor,
    moments: &AdamMoments,
    gradient: &Tensor,
    step: &AdamStep,
) -> Result<()> {
    let tensors = [weight, &moments.first, &moments.second, gradient];
    let storages = tensors.map(|tensor| std::ptr::from_ref(&*tensor.storage_and_layout().0));
    // Two locks on one storage would wait for each other for ever.
    if (1..storages.len()).any(|index| storages[..index].contains(&storages[index])) {
        refuse!("adam_update: weight, moments and gradient must not share memory");
    }
    read([gradient], |[gradient]| {
        modify(weight, |weight| {
            modify(&moments.first, |first| {
                modify(&moments.second, |second| {
                    let [weight, first, second] =
                        [weight, first, second].map(|all| all.par_chunks_mut(TASK_LEN));
                    (weight, first, second, gradient.par_chunks(TASK_LEN))
                        .into_par_iter()
                        .for_each(|(weight, first, second, gradient)| {
                            vectorized!(isa, |_| advance(weight, first, second, gradient, step))
                        });
                    Ok(())
                })
            })
        })
    })?
}

#[inline(always)]
fn advance(
    weight: &mut [f32],
    first: &mut [f32],
    second: &mut [f32],
    gradient: &[f32],
    step: &AdamStep,
) {
    let ((pull, kept), corrections) = (step.decay_terms(), step.corrections());
    let [pull, kept, epsilon] = [pull, kept, step.epsilon].map(|value| value as f32);
    let [first_share, second_share] = step.betas.map(|beta| (1.0 - beta) as f32);
    let step_size = (step.lr / corrections[0]) as f32;
    let root_correction = corrections[1].sqrt().recip() as f32;
    for (((w, m), v), &g) in weight.iter_mut().zip(first).zip(second).zip(gradient) {
        let g = g + pull * *w;
        *m += first_share * (g - *m);
        *v += second_share * (g * g - *v);
        *w = kept * *w - step_size * *m / (v.sqrt() * root_correction + epsilon);
    }
}
