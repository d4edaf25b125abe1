//! Chooses the numeric precision for training, in agreement with all ranks, and for inference.

use std::sync::Once;

use candle_core::Device;
use consort_dist::Collective;
use consort_ops::{PackedWeights, Packing, Parameters, Precision};
use consort_train::{PrecisionChoice, gather};

use crate::Result;

/// Resolves `auto` to the precision that all ranks use and that the run records, and logs the choice.
pub(crate) fn agreed(
    asked: PrecisionChoice,
    device: &Device,
    world: &dyn Collective,
) -> Result<PrecisionChoice> {
    use Precision::{Bf16, Tf32};
    let rounded = if asked == PrecisionChoice::Tf32 { Tf32 } else { Bf16 };
    let is_faster = !gather(world, &rounded.is_native(device))?.contains(&false);
    let (taken, message) = match (asked, is_faster) {
        (PrecisionChoice::Auto, true) => (PrecisionChoice::Bf16, "bf16, which is faster here"),
        (PrecisionChoice::Auto, false) => {
            (PrecisionChoice::F32, "f32, since bf16 is no faster here")
        }
        (PrecisionChoice::Bf16, true) => (asked, "bf16"),
        (PrecisionChoice::Bf16, false) if device.is_cpu() => {
            (asked, "bf16, although it is no faster than f32 here")
        }
        (PrecisionChoice::Bf16, false) => (asked, "f32, since the GPU has no bf16"),
        (PrecisionChoice::Tf32, true) => (asked, "tf32"),
        (PrecisionChoice::Tf32, false) => (asked, "f32, since the device has no tf32"),
        _ if Tf32.is_native(device) => {
            (asked, "f32; train.precision = tf32 or bf16 is faster here")
        }
        _ => (asked, "f32"),
    };
    tracing::info!("precision: {message}");
    Ok(taken)
}

/// How a model runs in inference: its precision, and on a CPU its weights packed in that precision.
///
/// The packed weights do not follow later training, so make a new value for each song or text.
#[derive(Clone, Debug)]
pub struct InferencePrecision {
    precision: Precision,
    packed: Option<PackedWeights>,
}

impl InferencePrecision {
    /// `asked` if given, or else the `training` precision on a GPU and f32 on a CPU.
    pub fn new(
        asked: Option<PrecisionChoice>,
        training: PrecisionChoice,
        parameters: &Parameters,
    ) -> Self {
        let device = parameters.device();
        let choice = asked.unwrap_or(if device.is_cpu() { PrecisionChoice::F32 } else { training });
        let precision = choice.on(device);
        let packing = match (choice, precision) {
            (PrecisionChoice::Int8, _) if !device.is_cpu() => {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| {
                    tracing::warn!("int8 is for CPUs, so the GPU runs in {precision}")
                });
                None
            }
            (PrecisionChoice::Int8, _) => Some(Packing::Int8),
            (_, Precision::Bf16) if device.is_cpu() => Some(Packing::Bf16),
            _ => None,
        };
        Self { precision, packed: packing.map(|packing| PackedWeights::new(parameters, packing)) }
    }

    /// Runs `work` in this precision.
    pub fn scope<T>(&self, work: impl FnOnce() -> T) -> T {
        self.precision.scope(|| match &self.packed {
            Some(weights) => weights.scope(work),
            None => work(),
        })
    }
}
