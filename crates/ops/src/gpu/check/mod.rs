//! The self-check: a GPU kernel is used only after its results match those of the op's plain definition (a reference
//! implementation in Candle ops) on the CPU.

mod cases;

use std::{cell::Cell, fmt, sync::OnceLock};

use candle_core::{DType, Device, Result, Tensor, Var};

use self::cases::Case;
use super::{GpuState, cache::Cache};
use crate::{Kernels, Precision, Tape, refuse};

macro_rules! families {
    ($($(#[$doc:meta])* $family:ident $name:literal,)*) => {
        /// A group of kernels that are self-checked together, and all replaced by their fallback if one fails.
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
    /// Permuting, concatenating, slicing, padding and selecting.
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
    /// Convolutions in `bfloat16`, in channels-last layout.
    ChannelsLast "channels_last",
    /// Attention with its rotary embedding, through cuBLAS.
    Attention "attention",
    /// FlashAttention-style attention in `bfloat16` on tensor cores, which stores no scores.
    FusedAttention "fused_attention",
    /// The polar position embedding.
    Polar "polar",
    /// The LSTM and the GRU, through cuBLAS.
    Lstm "lstm",
    /// The LSTM and the GRU in `bfloat16`, with one kernel for all time steps.
    PersistentLstm "persistent_lstm",
    /// The selective scan.
    Scan "scan",
    /// The STFT and its inverse, through cuFFT.
    Stft "stft",
    /// Depthwise convolutions and FIR filters.
    Filter "filter",
    /// The mean errors of losses.
    Distance "distance",
    /// The quantiles of masked losses.
    Quantile "quantile",
    /// Adam, fused with the EMA update.
    Adam "adam",
    /// The sums that a training step reads back from the GPU: the losses and the gradient norm.
    Tally "tally",
}

impl Family {
    /// The precision that this family runs in when `chosen` is configured. `None` if the family is not used then.
    pub(super) fn precision_under(
        self,
        chosen: Precision,
        has_tensor_cores: bool,
    ) -> Option<Precision> {
        use Precision::{Bf16, F32, Tf32};
        let chosen = if has_tensor_cores { chosen } else { F32 };
        match self {
            Self::Linear => Some(chosen),
            Self::FusedAttention | Self::ChannelsLast | Self::PersistentLstm => {
                (chosen == Bf16).then_some(Bf16)
            }
            // Even under bf16 these use TF32: they are the fallback for the three bf16-only families above.
            Self::Attention | Self::Convolution | Self::Lstm if chosen != F32 => Some(Tf32),
            Self::Norm | Self::LayerNorm if chosen == Bf16 => Some(Bf16),
            _ => Some(F32),
        }
    }

    /// Describes what runs instead if this family fails its self-check.
    fn fallback(self) -> &'static str {
        match self.precision_under(Precision::F32, false) {
            Some(_) => "their slower plain definitions",
            None => "the slower kernels for TF32",
        }
    }

    /// How many of an op's leading inputs may be `bfloat16`.
    pub(super) fn bf16_inputs(self) -> usize {
        match self {
            Self::Linear | Self::ChannelsLast => 1,
            Self::FusedAttention => 2,
            _ => 0,
        }
    }
}

const PRECISIONS: [Precision; 3] = [Precision::F32, Precision::Tf32, Precision::Bf16];

/// The self-check result of one kernel family in one precision.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Verdict {
    /// The kernel family that was checked.
    pub family: Family,
    /// The precision of the family's matrix products.
    pub precision: Precision,
    /// The worst numerical error as a fraction of the tolerance, or a description of the failure.
    pub outcome: std::result::Result<f64, String>,
}

/// The self-check result of every family on `device`, from the cache if possible. Empty for a device that does not use
/// GPU kernels.
#[doc(hidden)]
pub fn check_kernels(device: &Device) -> Vec<Verdict> {
    let (Some(state), mut verdicts) = (GpuState::of(device), Vec::new()) else { return Vec::new() };
    for &family in Family::ALL {
        let is_used = |&chosen: &Precision| {
            family.precision_under(chosen, state.backend.has_tensor_cores()) == Some(chosen)
        };
        for precision in PRECISIONS.into_iter().filter(is_used) {
            let outcome = state.verdict(family, precision).cloned();
            let outcome = outcome.unwrap_or_else(|error| Err(first_line(&error)));
            verdicts.push(Verdict { family, precision, outcome });
        }
    }
    verdicts
}

/// The worst numerical error as a fraction of the tolerance, or a description of the kernels' defect.
type Outcome = std::result::Result<f64, String>;

/// Kernel errors that leave the GPU usable.
const DEFECTS: [&str; 2] = ["NVRTC_ERROR_COMPILATION", "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"];
/// Kernel errors after which the process can no longer use the GPU.
const CRASHES: [&str; 4] =
    ["_ILLEGAL_ADDRESS", "_MISALIGNED_ADDRESS", "_ILLEGAL_INSTRUCTION", "_LAUNCH_FAILED"];

/// One GPU's self-check results so far, by family and precision.
#[derive(Default)]
pub(super) struct Trust([[OnceLock<Outcome>; PRECISIONS.len()]; Family::ALL.len()]);

/// Which kernels this thread's ops use without a self-check.
#[derive(Clone, Copy)]
enum Testing {
    /// Only this family. All other ops use their plain definitions, so that any mismatch is this family's fault.
    Only(Family),
    All,
}

thread_local! {
    static TESTING: Cell<Option<Testing>> = const { Cell::new(None) };
}

impl Testing {
    fn scope<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Testing>);
        impl Drop for Restore {
            fn drop(&mut self) {
                TESTING.set(self.0);
            }
        }
        let _restore = Restore(TESTING.replace(Some(self)));
        work()
    }
}

pub(super) fn is_testing() -> bool {
    TESTING.get().is_some()
}

/// Runs `work` with the GPU's kernels and no self-check, since the fallback would hide a kernel bug from a test.
#[doc(hidden)]
pub fn unchecked<T>(work: impl FnOnce() -> T) -> T {
    Testing::All.scope(work)
}

impl GpuState {
    pub(super) fn trusts(&self, family: Family, precision: Precision) -> Result<bool> {
        match TESTING.get() {
            Some(Testing::Only(tested)) => Ok(family == tested),
            Some(Testing::All) => Ok(true),
            None => Ok(self.verdict(family, precision)?.is_ok()),
        }
    }

    /// Runs the self-check unless its outcome is cached. An `Err`, such as a missing library, is not cached.
    fn verdict(&self, family: Family, precision: Precision) -> Result<&Outcome> {
        let known = &self.trust.0[family as usize][precision as usize];
        if let Some(outcome) = known.get() {
            return Ok(outcome);
        }
        let cache = Cache::of_user(&self.backend.identity(family)?);
        let name = format!("{family}-{precision}.txt");
        let text = match cache.read(&name) {
            Some(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            None => {
                let device = self.backend.device();
                // Finish queued work first, so that its crash is not blamed on this family.
                device.synchronize()?;
                let outcome = run_self_check(family, precision, device)?;
                let text = outcome.map_or_else(|defect| defect, |share| share.to_string());
                cache.write(&name, text.as_bytes());
                if device.synchronize().is_err() {
                    refuse!(
                        "the GPU's {family} kernels crashed in their self-check: {text}. Run the \
                         command again, and {} will run instead",
                        family.fallback()
                    );
                }
                text
            }
        };
        let outcome = text.parse().map_err(|_| text);
        if let Err(defect) = &outcome {
            let path = cache.path(&name);
            tracing::warn!(
                "the GPU's {family} kernels ({precision}) failed their self-check, so {} run instead: {defect}{}",
                family.fallback(),
                path.map(|path| format!("; delete {} to try again", path.display()))
                    .unwrap_or_default()
            );
        }
        Ok(known.get_or_init(|| outcome))
    }
}

/// The error's message, without the backtrace that Candle may append.
fn first_line(error: &candle_core::Error) -> String {
    error.to_string().lines().next().unwrap_or("an error without a message").to_owned()
}

/// Compares a family on `device` with its plain definitions on the CPU in double precision, forward
/// and backward.
fn run_self_check(family: Family, precision: Precision, device: &Device) -> Result<Outcome> {
    // TF32 keeps 11 significant bits and `bfloat16` 8. The f32 tolerance is far below the error of either.
    let bound = match precision {
        Precision::F32 => 3e-5,
        Precision::Tf32 => 4e-3,
        Precision::Bf16 => 2e-2,
    };
    let mut worst = 0f64;
    for case in cases::of(family) {
        let expected = Kernels::Plain.scope(|| results(&case, DType::F64, &Device::Cpu))??;
        let run = || precision.scope(|| results(&case, DType::F32, device));
        let found = match Testing::Only(family).scope(run) {
            Ok(found) => found,
            Err(error) => {
                // Libraries report a crash in their own words, but synchronising gives the driver's error code.
                let text = first_line(&device.synchronize().err().unwrap_or(error));
                if DEFECTS.iter().chain(&CRASHES).any(|code| text.contains(code)) {
                    return Ok(Err(format!("{} cannot run: {text}", case.name)));
                }
                refuse!("the GPU's {family} kernels cannot run: {text}");
            }
        };
        for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
            let norm =
                |tensor: &Tensor| Result::Ok(tensor.sqr()?.sum_all()?.to_scalar::<f64>()?.sqrt());
            let error = norm(&(found - expected)?)? / norm(expected)?;
            if error > bound || error.is_nan() {
                let what = if index == 0 { "result".into() } else { format!("gradient {index}") };
                let name = case.name;
                return Ok(Err(format!(
                    "{what} of {name} is off by {error:.1e}, but the tolerance is {bound:e}"
                )));
            }
            worst = worst.max(error / bound);
        }
    }
    Ok(Ok(worst))
}

/// Runs a case, and returns its output followed by each input's gradient, as `f64` tensors on the CPU.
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
    let output = if output.dtype() == DType::BF16 { output.to_f32()? } else { output };
    let mut tensors = vec![output.detach()];
    if output.needs_gradient() {
        let mut gradients = output.backward_from(&random(output.dims())?)?;
        for variable in &variables {
            let Some(gradient) = gradients.take(variable) else { refuse!("a gradient is missing") };
            tensors.push(gradient);
        }
    }
    tensors.iter().map(|tensor| tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)).collect()
}
