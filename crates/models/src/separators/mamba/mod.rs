//! BS-Mamba2 (Kim and Choi, "Mamba2 Meets Silence: Robust Vocal Source Separation for Sparse Regions"), laid out as in
//! MSST: BS-RoFormer, with a Mamba-2 layer in each direction in place of each transformer.

mod config;
mod family;

use std::sync::Arc;

use candle_core::{Device, Result, Var};
use consort_ops::{
    Activation, Initializer, LinearOptions, ScanOptions, Traced, activate, depthwise_along_steps,
    grouped_linear, linear, selective_scan,
};

pub use self::{
    config::{BsMamba2Config, MambaModules},
    family::FAMILY,
};
use super::roformer::{Axis, Design, Roformer, RoformerOptions};
use crate::{
    SeparatorShape,
    layers::{Conv, Linear, Positions, RmsNorm, Transformer},
};

// Upstream's model has no keys for the sizes of a Mamba-2 layer.
const EXPANSION: usize = 4;
const HEAD_SIZE: usize = 64;
const STATE_SIZE: usize = 128;
const TAPS: usize = 4;

fn build(
    config: &BsMamba2Config,
    shape: SeparatorShape,
    seed: u64,
    device: &Device,
) -> Result<Roformer> {
    let (sizes, options) = (
        config.network.transformer(),
        RoformerOptions { zero_dc: false, ..RoformerOptions::default() },
    );
    Roformer::new(
        Design::new(&config.network, &options, config.bands.bins()),
        shape,
        seed,
        device,
        |init, axis| {
            let depth = match (config.module_type, axis) {
                (MambaModules::Mamba2, _) | (MambaModules::Mamba2Roformer, Axis::Time) => {
                    let layer = BothWays::new(init, sizes.dim)?;
                    return Ok(Arc::new(move |x| layer.forward(x)));
                }
                (_, Axis::Time) => config.time_module_depth,
                _ => config.freq_module_depth,
            };
            let transformer =
                Transformer::new(init, sizes, Positions::Rotary(sizes.dim_head), depth, false)?;
            Ok(Arc::new(move |x| transformer.forward(x)))
        },
    )
}

/// A Mamba-2 layer in each direction, and a residual layer that merges them.
struct BothWays {
    directions: [Mamba; 2],
    /// `[2 * dim, dim, 1]`, as upstream has a transposed convolution.
    merging: Conv,
}

impl BothWays {
    fn new(mut init: Initializer, dim: usize) -> Result<Self> {
        Ok(Self {
            directions: [
                Mamba::new(init.scope("forward_blocks.0"), dim, false)?,
                Mamba::new(init.scope("backward_blocks.0"), dim, true)?,
            ],
            merging: Conv::transposed(
                init.scope("linear"),
                &[2 * dim, dim, 1],
                Default::default(),
            )?,
        })
    }

    fn forward(&self, input: &Traced) -> Result<Traced> {
        let [along, against] = self.directions.each_ref().map(|direction| direction.forward(input));
        let both = Traced::concat(&[&along?, &against?], input.dims().len() - 1)?;
        let weight = input.tape().trace(&self.merging.weight)?;
        let (weight, bias) = (
            weight.reshape(&weight.dims()[..2])?.permute(&[1, 0])?,
            self.merging.traced_bias(input)?,
        );
        grouped_linear(
            &both,
            &[&weight],
            LinearOptions::default().bias(bias.as_ref()).residual(input),
        )
    }
}

/// A residual Mamba-2 layer.
struct Mamba {
    is_reversed: bool,
    norm: RmsNorm,
    /// Gives the gates, the scan's input, and the step sizes.
    widening: Var,
    convolution: Conv,
    step_bias: Var,
    log_rates: Var,
    skips: Var,
    gated_norm: RmsNorm,
    narrowing: Linear,
}

impl Mamba {
    fn new(mut init: Initializer, dim: usize, is_reversed: bool) -> Result<Self> {
        let norm = RmsNorm::with_epsilon(init.scope("norm"), dim)?;
        let (mut init, inner) = (init.scope("mixer"), EXPANSION * dim);
        let (heads, scanned) = (inner / HEAD_SIZE, inner + 2 * STATE_SIZE);
        // The step sizes start log-uniform from 0.001 to 0.1, and the decay rates uniform from 1 to 16.
        let inverse_softplus = |step: f32| step.exp_m1().ln();
        Ok(Self {
            is_reversed,
            norm,
            widening: init.layer_weight("in_proj.weight", &[inner + scanned + heads, dim])?,
            convolution: Conv::new(init.scope("conv1d"), &[scanned, 1, TAPS], Default::default())?,
            step_bias: init
                .drawn("dt_bias", &[heads], |unit| inverse_softplus(0.001 * 100f32.powf(unit)))?,
            log_rates: init.drawn("A_log", &[heads], |unit| (1.0 + 15.0 * unit).ln())?,
            skips: init.constant("D", &[heads], 1.0)?,
            gated_norm: RmsNorm::with_epsilon(init.scope("norm"), inner)?,
            narrowing: Linear::without_bias(init.scope("out_proj"), inner, dim)?,
        })
    }

    fn forward(&self, input: &Traced) -> Result<Traced> {
        let (tape, normal, heads) =
            (input.tape(), self.norm.forward(input)?, self.skips.elem_count());
        let (weight, inner) = (tape.trace(&self.widening)?, heads * HEAD_SIZE);
        let scanned = inner + 2 * STATE_SIZE;
        let (step_weight, step_bias) =
            (weight.narrow(0, inner + scanned, heads)?, tape.trace(&self.step_bias)?);
        let steps =
            grouped_linear(&normal, &[&step_weight], LinearOptions::default().bias(&step_bias))?;
        let features = self.convolve(&linear(&normal, &weight.narrow(0, inner, scanned)?)?)?;
        let rates = tape.trace(&self.log_rates)?.map(|logs| logs.exp()?.neg())?;
        let states = selective_scan(
            &activate(&features, Activation::Silu)?,
            &activate(&steps, Activation::Softplus)?,
            [&rates, &tape.trace(&self.skips)?],
            ScanOptions::state_size(STATE_SIZE).reversed(self.is_reversed),
        )?;
        drop(features);
        let gated = states
            .mul(&activate(&linear(&normal, &weight.narrow(0, 0, inner)?)?, Activation::Silu)?)?;
        self.narrowing.forward_with(
            &self.gated_norm.before_layer(&gated)?,
            LinearOptions::default().residual(input),
        )
    }

    /// The convolution, which is causal in this layer's direction.
    fn convolve(&self, input: &Traced) -> Result<Traced> {
        let weight = input.tape().trace(&self.convolution.weight)?;
        let (weight, before) = match self.is_reversed {
            true => (weight.select(2, &Vec::from_iter((0..TAPS).rev()))?, 0),
            false => (weight, TAPS - 1),
        };
        depthwise_along_steps(input, &weight, self.convolution.traced_bias(input)?.as_ref(), before)
    }
}
