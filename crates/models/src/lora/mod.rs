//! Low-rank adaptation (Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models") of any separator, or of F5-TTS. The
//! network's code is unchanged: the gradient tape substitutes the adapted weights during the forward pass.

mod config;
mod merging;

use std::{collections::HashMap, rc::Rc, sync::Arc};

use candle_core::{Result, Tensor, TensorId, Var};
use consort_ops::{Dropout, Initializer, Parameter, Parameters, Tape, Traced, dropout, linear};

use self::merging::{DOWN, SCALE, UP};
pub use self::{
    config::LoraConfig,
    merging::{adapter_file, merge_adapters, merge_own_adapters},
};
use crate::{Blend, Separator, StemWeights, WaveformLoss};

/// A separator in which each chosen weight W acts as W + scale × B A, where A and B have low rank.
///
/// Its parameters are the network's, plus `<layer>.lora_A` and `<layer>.lora_B` for each adapter. The trainer must
/// freeze [`LoraConfig::frozen`]. [`merge_own_adapters`] converts the result to plain weights.
pub struct Lora {
    network: Box<dyn Separator>,
    parameters: Parameters,
    adapters: Adapters,
}

/// The adapter of each adapted weight. The default has none.
#[derive(Clone, Default)]
pub(crate) struct Adapters(Arc<HashMap<TensorId, Adapter>>);

struct Adapter {
    down: Var,
    up: Var,
    scale: f64,
    dropout: Dropout,
}

impl Lora {
    /// Wraps `network`. Each A is drawn from `seed` and each B is zero, so the output is unchanged at first.
    pub fn new(network: Box<dyn Separator>, config: &LoraConfig, seed: u64) -> crate::Result<Self> {
        let (adapters, parameters) = Adapters::new(network.parameters(), config, seed)?;
        Ok(Self { network, parameters, adapters })
    }
}

impl Adapters {
    /// Also returns the parameters of `base` together with the adapters' own.
    pub(crate) fn new(
        base: &Parameters,
        config: &LoraConfig,
        seed: u64,
    ) -> crate::Result<(Self, Parameters)> {
        config.check()?;
        let rank = config.rank;
        let (mut parameters, mut adapters) = (base.clone(), HashMap::new());
        let scale = config.scale(rank) as f32;
        for Parameter { name, var, .. } in config.adapted(base)? {
            let layer = name.strip_suffix(".weight").unwrap_or(name);
            let (outputs, inputs) = (var.dims()[0], var.dims()[1..].iter().product());
            let mut init = Initializer::new(&mut parameters, seed, var.device());
            let down = init.layer_weight(&format!("{layer}{DOWN}"), &[rank, inputs])?;
            let up = init.constant(&format!("{layer}{UP}"), &[outputs, rank], 0.0)?;
            if adapters.is_empty() {
                init.buffer(SCALE, &Tensor::new(scale, var.device())?)?;
            }
            let dropout = Dropout::new(config.dropout, &format!("{layer}.lora_dropout"));
            adapters.insert(var.id(), Adapter { down, up, scale: scale.into(), dropout });
        }
        Ok((Self(Arc::new(adapters)), parameters))
    }

    /// A handle of `tape` on which the weights are adapted.
    pub(crate) fn on(&self, tape: &Tape) -> Tape {
        let Self(adapters) = self.clone();
        if adapters.is_empty() {
            return tape.clone();
        }
        tape.substituting(Rc::new(move |tape: &Tape, weight: &Tensor| {
            adapters.get(&weight.id()).map(|adapter| adapter.apply(tape, weight)).transpose()
        }))
    }
}

// Every method must be forwarded, or the trait's default would hide the network's override.
#[warn(clippy::missing_trait_methods)]
impl Separator for Lora {
    fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    fn forward(&self, mixture: &Traced) -> Result<Traced> {
        let adapting = self.adapters.on(mixture.tape());
        self.network.forward(&mixture.on(&adapting)?)?.on(mixture.tape())
    }

    fn shortest_chunk(&self) -> Option<usize> {
        self.network.shortest_chunk()
    }

    fn blend(&self) -> Blend {
        self.network.blend()
    }

    fn own_loss(&self) -> Option<WaveformLoss> {
        self.network.own_loss()
    }

    fn unused(&self) -> Vec<String> {
        self.network.unused()
    }

    fn stem_weights(&self) -> Vec<StemWeights> {
        self.network.stem_weights()
    }

    fn separate(&self, mixture: &Tensor) -> Result<Tensor> {
        Ok(self.forward(&Tape::inference().trace(mixture)?)?.detach())
    }
}

impl Adapter {
    fn apply(&self, tape: &Tape, weight: &Tensor) -> Result<Traced> {
        let mut down = tape.trace(&self.down)?;
        if self.dropout.is_active(tape) {
            // The examples share one adapted weight, so they share one dropout mask, applied to the columns of A.
            let shared = tape.example_keys().and_then(|keys| keys.get(..1)).unwrap_or_default();
            let ones = Tensor::ones((1, self.down.dim(1)?), down.dtype(), down.device())?;
            let mask = dropout(&tape.with_examples(shared).trace(&ones)?, self.dropout)?.detach();
            down = down.map(|down| down.broadcast_mul(&mask))?;
        }
        adapted(&tape.trace(weight)?, &down, &tape.trace(&self.up)?, self.scale)
    }
}

/// `weight + scale * up @ down`. `up` is `[outputs, rank]`, and `down` is `[rank, weight.numel() / outputs]`.
fn adapted(weight: &Traced, down: &Traced, up: &Traced, scale: f64) -> Result<Traced> {
    let change = linear(&up.map(|up| up * scale)?, &down.permute(&[1, 0])?)?;
    weight.add(&change.reshape(weight.dims())?)
}
