//! Normalisation layers: group, instance and batch norm (channels first), and layer and RMS norm (features last).

use candle_core::{DType, Result, Tensor, Var};
use consort_ops::{
    Activation, Initializer, NormOptions, RunningStatistics, Traced, activate, batch_norm,
    group_norm, grouped_layer_norm, layer_norm, rms_norm,
};

use super::SideBySide;

/// A norm's scale and shift.
pub(crate) fn affine(init: &mut Initializer, len: usize) -> Result<[Var; 2]> {
    Ok([init.constant("weight", &[len], 1.0)?, init.constant("bias", &[len], 0.0)?])
}

/// The norm of a [`NormActivation`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "they are PyTorch's")]
pub enum NormKind {
    None,
    Instance,
    Groups(usize),
    Batch,
}

/// A norm with a learnt scale and shift, and the activation after it.
pub struct NormActivation {
    norm: Norm,
    activation: Activation,
}

enum Norm {
    None,
    Groups { affine: [Var; 2], groups: usize },
    Batch { affine: [Var; 2], norm: BatchNorm },
}

impl NormActivation {
    /// Creates the layer, for inputs of `[batch, channels, ..]`.
    pub fn new(
        mut init: Initializer,
        channels: usize,
        kind: NormKind,
        activation: Activation,
    ) -> Result<Self> {
        let norm = match kind {
            NormKind::None => Norm::None,
            NormKind::Instance => {
                Norm::Groups { affine: affine(&mut init, channels)?, groups: channels }
            }
            NormKind::Groups(groups) => {
                Norm::Groups { affine: affine(&mut init, channels)?, groups }
            }
            NormKind::Batch => Norm::Batch {
                affine: affine(&mut init, channels)?,
                norm: BatchNorm::new(&mut init, channels)?,
            },
        };
        Ok(Self { norm, activation })
    }

    /// Normalises and activates.
    pub fn forward(&self, input: &Traced) -> Result<Traced> {
        self.forward_with(input, NormOptions::default())
    }

    /// The forward pass for an output that feeds only one convolution or linear layer, and so may be bf16.
    pub fn before_layer(&self, input: &Traced) -> Result<Traced> {
        self.forward_with(input, NormOptions::default().allow_bf16())
    }

    fn forward_with(&self, input: &Traced, options: NormOptions) -> Result<Traced> {
        let (tape, options) = (input.tape(), options.activation(self.activation));
        match &self.norm {
            Norm::None => activate(input, self.activation),
            Norm::Groups { affine: [weight, bias], groups } => {
                group_norm(input, *groups, &tape.trace(weight)?, &tape.trace(bias)?, options)
            }
            Norm::Batch { affine: [weight, bias], norm } => {
                norm.forward(input, [weight, bias].map(Var::as_tensor), options)
            }
        }
    }
}

/// A batch norm's running statistics. The caller holds the scale and shift, if any.
pub(crate) struct BatchNorm {
    running: RunningStatistics,
    batches: Var,
}

impl BatchNorm {
    pub(crate) fn new(init: &mut Initializer, channels: usize) -> Result<Self> {
        let zeros = Tensor::zeros(channels, DType::F32, init.device())?;
        let mean = init.buffer("running_mean", &zeros)?;
        let running =
            RunningStatistics::new(mean, init.buffer("running_var", &zeros.ones_like()?)?);
        Ok(Self {
            running,
            batches: init.buffer("num_batches_tracked", &Tensor::new(0i64, init.device())?)?,
        })
    }

    pub(crate) fn forward(
        &self,
        input: &Traced,
        [weight, bias]: [&Tensor; 2],
        options: NormOptions,
    ) -> Result<Traced> {
        let tape = input.tape();
        if tape.is_recording() && !tape.is_repeat() {
            self.batches.set(&(self.batches.as_detached_tensor() + 1.0)?)?;
        }
        batch_norm(input, &self.running, &tape.trace(weight)?, &tape.trace(bias)?, options)
    }
}

/// Layer normalisation of `[batch, .., features]`.
pub struct LayerNorm {
    affine: [Var; 2],
    is_per_example: bool,
    options: NormOptions,
}

impl LayerNorm {
    /// PyTorch's `LayerNorm`.
    pub fn of_step(mut init: Initializer, features: usize) -> Result<Self> {
        Ok(Self {
            affine: affine(&mut init, features)?,
            is_per_example: false,
            options: NormOptions::default(),
        })
    }

    /// Sets the epsilon, which is 1e-5 by default.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { options: self.options.epsilon(epsilon), ..self }
    }

    pub(crate) fn activation(self, activation: Activation) -> Self {
        Self { options: self.options.activation(activation), ..self }
    }

    /// PyTorch's `GroupNorm` with one group.
    pub fn of_example(init: Initializer, features: usize) -> Result<Self> {
        Ok(Self { is_per_example: true, ..Self::of_step(init, features)? })
    }

    /// Normalises, scales and shifts.
    pub fn forward(&self, input: &Traced) -> Result<Traced> {
        let first_dim = if self.is_per_example { 1 } else { input.dims().len() - 1 };
        let [weight, bias] = self.affine.each_ref().map(|it| input.tape().trace(it));
        layer_norm(input, first_dim, &weight?, &bias?, self.options)
    }
}

/// The norms must be of single steps, and have the same options.
impl SideBySide for LayerNorm {
    fn side_by_side(norms: &[Self], input: &Traced) -> Result<Traced> {
        let [weights, biases] = [0, 1].map(|part| {
            norms
                .iter()
                .map(|norm| input.tape().trace(&norm.affine[part]))
                .collect::<Result<Vec<_>>>()
        });
        grouped_layer_norm(
            input,
            &Vec::from_iter(&weights?),
            &Vec::from_iter(&biases?),
            norms[0].options,
        )
    }
}

/// RMS normalisation of each step's features, with a learnt scale.
pub struct RmsNorm {
    scale: Var,
    options: NormOptions,
}

impl RmsNorm {
    /// Creates the RoFormers' layer, whose scale is `gamma` and starts at 1.
    pub fn new(mut init: Initializer, features: usize) -> Result<Self> {
        // This approximates their `F.normalize`, which clamps the L2 norm to at least 1e-12.
        let options = NormOptions::default().epsilon(1e-26);
        Ok(Self { scale: init.constant("gamma", &[features], 1.0)?, options })
    }

    /// Creates PyTorch's `RMSNorm` with an epsilon of 1e-5, whose scale is `weight`.
    pub fn with_epsilon(mut init: Initializer, features: usize) -> Result<Self> {
        Ok(Self {
            scale: init.constant("weight", &[features], 1.0)?,
            options: NormOptions::default(),
        })
    }

    /// Normalises and scales.
    pub fn forward(&self, input: &Traced) -> Result<Traced> {
        Self::side_by_side(std::slice::from_ref(self), input)
    }

    /// The forward pass for an output that feeds only one linear layer, and so may be bf16.
    pub fn before_layer(&self, input: &Traced) -> Result<Traced> {
        rms_norm(input, &[&input.tape().trace(&self.scale)?], self.options.allow_bf16())
    }
}

/// The norms must have the same epsilon.
impl SideBySide for RmsNorm {
    fn side_by_side(norms: &[Self], input: &Traced) -> Result<Traced> {
        let weights =
            norms.iter().map(|norm| input.tape().trace(&norm.scale)).collect::<Result<Vec<_>>>()?;
        rms_norm(input, &Vec::from_iter(&weights), norms[0].options)
    }
}
