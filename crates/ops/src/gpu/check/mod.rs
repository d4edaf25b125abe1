//! The self-check: no kernel is used on a card until it has matched its plain definition there.

mod cases;
#[cfg(test)]
mod tests;

use std::{
    cell::Cell,
    fmt,
    sync::{
        OnceLock,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};

use candle_core::{DType, Device, Result, Tensor, Var};

use self::cases::Case;
use super::{Card, cache::Cache, is_out_of_memory};
use crate::{Kernels, Precision, Tape, refuse};

macro_rules! families {
    ($($(#[$doc:meta])* $family:ident $name:literal,)*) => {
        /// Kernels that are checked together, and give way together.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        #[doc(hidden)]
        pub enum Family {
            $($(#[$doc])* $family,)*
        }

        impl Family {
            const ALL: &[Self] = &[$(Self::$family),*];
        }

        impl fmt::Display for Family {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self {
                    $(Self::$family => $name,)*
                })
            }
        }
    };
}

families! {
    /// Arithmetic, activations, dropout and magnitudes.
    Elementwise "elementwise",
    /// Permuting, joining, cutting, padding and selecting.
    Copy "copy",
    /// Scaling and shifting.
    Broadcast "broadcast",
    /// Instance, group and batch norms.
    Norm "norm",
    /// Layer and RMS norms.
    LayerNorm "layer_norm",
    /// Linear layers, through cuBLAS.
    Linear "linear",
    /// Convolutions and their transposes, through cuDNN.
    Convolution "convolution",
    /// Attention with its rotary embedding, through cuBLAS.
    Attention "attention",
    /// The LSTM, through cuBLAS.
    Lstm "lstm",
    /// The STFT and its inverse, through cuFFT.
    Stft "stft",
    /// Depthwise convolutions and FIR filters.
    Filter "filter",
    /// The mean errors of losses.
    Distance "distance",
    /// The quantiles of masked losses.
    Quantile "quantile",
    /// Adam with its moving average.
    Adam "adam",
    /// The sums of a step's verdict.
    Tally "tally",
}

impl Family {
    pub(super) fn has_products(self) -> bool {
        matches!(self, Self::Linear | Self::Convolution | Self::Attention | Self::Lstm)
    }
}

const PRECISIONS: [Precision; 3] = [Precision::F32, Precision::Tf32, Precision::Bf16];

/// How one family did in one precision.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Verdict {
    /// The kernels.
    pub family: Family,
    /// That of their products.
    pub precision: Precision,
    /// The worst error as a share of what is allowed, or else what is wrong.
    pub outcome: std::result::Result<f64, String>,
}

/// Compares every family on `device` with its plain definitions on the CPU in double precision,
/// forward and backward. No cached verdict is used or changed. A device without GPU kernels gets none.
#[doc(hidden)]
pub fn check_kernels(device: &Device) -> Vec<Verdict> {
    let (Some(card), mut verdicts) = (Card::of(device), Vec::new()) else { return Vec::new() };
    for &family in Family::ALL {
        let is_rounded = family.has_products() && card.backend.has_tensor_cores();
        for &precision in if is_rounded { &PRECISIONS[..] } else { &PRECISIONS[..1] } {
            let outcome = trial(family, precision, device).map_err(|error| first_line(&error));
            verdicts.push(Verdict { family, precision, outcome });
        }
    }
    verdicts
}

const UNKNOWN: u8 = 0;
const PASSED: u8 = 1;
const FAILED: u8 = 2;

/// The verdicts on one card so far.
#[derive(Default)]
pub(super) struct Trust {
    verdicts: [[AtomicU8; PRECISIONS.len()]; Family::ALL.len()],
    cache: OnceLock<Cache>,
}

impl Trust {
    /// For kernels that are themselves under test, where a way out would hide a fault.
    pub(super) fn blind() -> Self {
        let trust = Self::default();
        trust.verdicts.as_flattened().iter().for_each(|verdict| verdict.store(PASSED, Relaxed));
        trust
    }
}

thread_local! {
    static ON_TRIAL: Cell<Option<Family>> = const { Cell::new(None) };
}

impl Card {
    pub(super) fn trusts(&self, family: Family, precision: Precision) -> bool {
        // All other ops of a trial are plain, so that a fault is this family's.
        if let Some(on_trial) = ON_TRIAL.get() {
            return family == on_trial;
        }
        let verdict = &self.trust.verdicts[family as usize][precision as usize];
        if verdict.load(Relaxed) == UNKNOWN {
            verdict.store(self.judge(family, precision), Relaxed);
        }
        verdict.load(Relaxed) == PASSED
    }

    /// The cache has a file for each verdict, which holds the fault if there is one.
    fn judge(&self, family: Family, precision: Precision) -> u8 {
        let cache = self.trust.cache.get_or_init(|| Cache::of_user(&self.backend.identity()));
        let name = format!("{family}-{precision}.txt");
        let fault = match cache.read(&name) {
            Some(fault) => String::from_utf8_lossy(&fault).into_owned(),
            None => {
                let fault = match trial(family, precision, self.backend.device()) {
                    Ok(_) => String::new(),
                    // That says nothing of the kernels.
                    Err(error) if is_out_of_memory(&error) => return UNKNOWN,
                    Err(error) => first_line(&error),
                };
                cache.write(&name, fault.as_bytes());
                fault
            }
        };
        if fault.is_empty() {
            return PASSED;
        }
        let again =
            cache.path(&name).map(|path| format!("; delete {} to try again", path.display()));
        tracing::warn!(
            "the GPU's {family} kernels ({precision}) failed their self-check, so their slower \
             plain definitions run instead: {fault}{}",
            again.unwrap_or_default()
        );
        FAILED
    }
}

/// Candle may add a backtrace.
fn first_line(error: &candle_core::Error) -> String {
    error.to_string().lines().next().unwrap_or("an error without a message").to_owned()
}

/// The worst error as a share of its bound.
fn trial(family: Family, precision: Precision, device: &Device) -> Result<f64> {
    struct Restore(Option<Family>);
    impl Drop for Restore {
        fn drop(&mut self) {
            ON_TRIAL.set(self.0);
        }
    }
    let _restore = Restore(ON_TRIAL.replace(Some(family)));
    // TF32 keeps 11 bits of a factor and `bfloat16` 8. Single precision's bound is far below both.
    let bound = match precision {
        Precision::F32 => 3e-5,
        Precision::Tf32 => 4e-3,
        Precision::Bf16 => 2e-2,
    };
    let mut worst = 0f64;
    for case in cases::of(family) {
        let expected = Kernels::Plain.scope(|| results(&case, DType::F64, &Device::Cpu))??;
        let found = precision.scope(|| results(&case, DType::F32, device));
        let found =
            found.or_else(|error| refuse!("{} cannot run: {}", case.name, first_line(&error)))?;
        for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
            let norm =
                |tensor: &Tensor| Result::Ok(tensor.sqr()?.sum_all()?.to_scalar::<f64>()?.sqrt());
            let error = norm(&(found - expected)?)? / norm(expected)?;
            if error > bound || error.is_nan() {
                let what = if index == 0 { "result".into() } else { format!("gradient {index}") };
                refuse!("{what} of {} is off by {error:.1e}, and may be by {bound:e}", case.name);
            }
            worst = worst.max(error / bound);
        }
    }
    Ok(worst)
}

/// The result and then each input's gradient, on the CPU in double precision.
fn results(case: &Case, dtype: DType, device: &Device) -> Result<Vec<Tensor>> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut random = |dims: &[usize]| {
        let values = (0..dims.iter().product()).map(|_| 4.0 * rng.f32() - 2.0).collect();
        Tensor::from_vec(values, dims, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)
    };
    let variables = case.shapes.iter().map(|dims| Var::from_tensor(&random(dims)?));
    let (variables, tape) =
        (variables.collect::<Result<Vec<_>>>()?, Tape::recording().with_examples(&[1, 2]));
    let inputs = variables.iter().map(|variable| tape.trace(variable));
    let output = (case.op)(&inputs.collect::<Result<Vec<_>>>()?)?;
    let mut all = vec![output.detach()];
    if output.needs_gradient() {
        let mut gradients = output.backward_from(&random(output.dims())?)?;
        for variable in &variables {
            let Some(gradient) = gradients.take(variable) else { refuse!("a gradient is missing") };
            all.push(gradient);
        }
    }
    all.iter().map(|tensor| tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)).collect()
}
