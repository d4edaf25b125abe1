//! The layers that `scnet_masked` adds, on `[batch, planes, bins, frames]`.

use std::sync::Arc;

use candle_core::{Result, Var};
use consort_ops::{Activation, Initializer, ScaleShift, Traced, activate, checkpoint, scale_shift};

use crate::{StemWeights, layers::Conv};

const HIDDEN: usize = 64;

pub(super) struct Masking {
    positions: Var,
    layers: Arc<[Conv; 2]>,
}

impl Masking {
    pub(super) fn new(
        init: &mut Initializer,
        [planes, bins]: [usize; 2],
        stems: usize,
    ) -> Result<Self> {
        let first = Conv::same(init.scope("mask_layer.0"), &[HIDDEN, planes * stems, 3, 3])?;
        let second = Conv::same(init.scope("mask_layer.2"), &[planes * stems, HIDDEN, 1, 1])?;
        Ok(Self {
            positions: init.normal("pos_embed_f", &[1, planes, bins, 1], 0.02)?,
            layers: Arc::new([first, second]),
        })
    }

    /// Adds the learnt embedding of each frequency.
    pub(super) fn add_positions(&self, input: &Traced) -> Result<Traced> {
        let positions = input.tape().trace(&self.positions)?.reshape(&input.dims()[1..3])?;
        scale_shift(input, 1, ScaleShift::default().shift(&positions))
    }

    /// Turns the decoder's output into complex masks.
    pub(super) fn masks(&self, decoded: &Traced) -> Result<Traced> {
        let layers = self.layers.clone();
        checkpoint([decoded], move |[decoded]| {
            let hidden = activate(&layers[0].forward(decoded)?, Activation::Gelu)?;
            activate(&layers[1].forward(&hidden)?, Activation::Tanh)
        })
    }

    pub(super) fn stem_weights() -> [StemWeights; 3] {
        let output = |part| StemWeights::Blocks { name: format!("mask_layer.2.{part}"), axis: 0 };
        [
            StemWeights::Mixed { name: "mask_layer.0.weight".into(), axis: 1 },
            output("weight"),
            output("bias"),
        ]
    }
}
