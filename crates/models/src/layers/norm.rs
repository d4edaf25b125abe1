//! Layers that own their weights, named and initialised as PyTorch's are. None has a bias.

use candle_core::{DType, Result, Tensor, Var};
use consort_ops::{
    Activation, ConvOptions, Initializer, NormOptions, RunningStatistics, Traced, activate,
    batch_norm, conv_transpose2d, conv2d, group_norm, linear,
};

/// A layer that is linear in its input.
pub(crate) struct Projection {
    weight: Var,
    kind: ProjectionKind,
}

#[derive(Clone, Copy)]
enum ProjectionKind {
    Linear,
    Conv(ConvOptions),
    ConvTranspose(ConvOptions),
}

impl Projection {
    pub(crate) fn linear(init: Initializer, inputs: usize, outputs: usize) -> Result<Self> {
        Self::new(init, &[outputs, inputs], ProjectionKind::Linear)
    }

    /// A convolution with an odd, square kernel that keeps the size of its input.
    pub(crate) fn conv(
        init: Initializer,
        inputs: usize,
        outputs: usize,
        side: usize,
    ) -> Result<Self> {
        let options = ConvOptions::default().padding([side / 2; 2]);
        Self::new(init, &[outputs, inputs, side, side], ProjectionKind::Conv(options))
    }

    /// A convolution that divides each axis by its `scale`.
    pub(crate) fn downscale(
        init: Initializer,
        inputs: usize,
        outputs: usize,
        scale: [usize; 2],
    ) -> Result<Self> {
        let kind = ProjectionKind::Conv(ConvOptions::default().stride(scale));
        Self::new(init, &[outputs, inputs, scale[0], scale[1]], kind)
    }

    /// A transposed convolution that multiplies each axis by its `scale`.
    pub(crate) fn upscale(
        init: Initializer,
        inputs: usize,
        outputs: usize,
        scale: [usize; 2],
    ) -> Result<Self> {
        let kind = ProjectionKind::ConvTranspose(ConvOptions::default().stride(scale));
        Self::new(init, &[inputs, outputs, scale[0], scale[1]], kind)
    }

    fn new(mut init: Initializer, dims: &[usize], kind: ProjectionKind) -> Result<Self> {
        Ok(Self { weight: init.layer_weight("weight", dims)?, kind })
    }

    pub(crate) fn forward(&self, input: &Traced) -> Result<Traced> {
        let weight = input.tape().trace(&self.weight)?;
        match self.kind {
            ProjectionKind::Linear => linear(input, &weight),
            ProjectionKind::Conv(options) => conv2d(input, &weight, None, options),
            ProjectionKind::ConvTranspose(options) => {
                conv_transpose2d(input, &weight, None, options)
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NormKind {
    None,
    Instance,
    Groups(usize),
    Batch,
}

/// A norm with a learnt scale and shift, and the activation after it.
pub(crate) struct NormActivation {
    norm: Norm,
    activation: Activation,
}

enum Norm {
    None,
    Groups { affine: [Var; 2], groups: usize },
    Batch { affine: [Var; 2], running: RunningStatistics, batches: Var },
}

impl NormActivation {
    pub(crate) fn new(
        mut init: Initializer,
        channels: usize,
        kind: NormKind,
        activation: Activation,
    ) -> Result<Self> {
        let mut affine = || -> Result<_> {
            Ok([
                init.constant("weight", &[channels], 1.0)?,
                init.constant("bias", &[channels], 0.0)?,
            ])
        };
        let norm = match kind {
            NormKind::None => Norm::None,
            NormKind::Instance => Norm::Groups { affine: affine()?, groups: channels },
            NormKind::Groups(groups) => Norm::Groups { affine: affine()?, groups },
            NormKind::Batch => {
                let affine = affine()?;
                let zeros = Tensor::zeros(channels, DType::F32, init.device())?;
                let mean = init.buffer("running_mean", &zeros)?;
                let variance = init.buffer("running_var", &zeros.ones_like()?)?;
                let batches =
                    init.buffer("num_batches_tracked", &Tensor::new(0i64, init.device())?)?;
                Norm::Batch { affine, running: RunningStatistics::new(mean, variance), batches }
            }
        };
        Ok(Self { norm, activation })
    }

    pub(crate) fn forward(&self, input: &Traced) -> Result<Traced> {
        let (tape, options) = (input.tape(), NormOptions::default().activation(self.activation));
        match &self.norm {
            Norm::None => activate(input, self.activation),
            Norm::Groups { affine: [weight, bias], groups } => {
                group_norm(input, *groups, &tape.trace(weight)?, &tape.trace(bias)?, options)
            }
            Norm::Batch { affine: [weight, bias], running, batches } => {
                if tape.is_recording() && !tape.is_repeat() {
                    batches.set(&(batches.as_detached_tensor() + 1.0)?)?;
                }
                batch_norm(input, running, &tape.trace(weight)?, &tape.trace(bias)?, options)
            }
        }
    }
}
