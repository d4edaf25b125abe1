//! Settling a run's precision among its ranks.

use candle_core::Device;
use consort_dist::Collective;
use consort_train::{Precision, gather};

use crate::Result;

/// The precision that all ranks take and the run records, which is never `auto`.
pub(crate) fn agreed(
    asked: Precision,
    device: &Device,
    world: &dyn Collective,
) -> Result<Precision> {
    use consort_ops::Precision::{Bf16, Tf32};
    let rounded = if asked == Precision::Tf32 { Tf32 } else { Bf16 };
    let is_faster = !gather(world, &rounded.is_native(device))?.contains(&false);
    let (taken, told) = match (asked, is_faster) {
        (Precision::Auto, true) => (Precision::Bf16, "bf16, which is faster here"),
        (Precision::Auto, false) => (Precision::F32, "f32, since bf16 is no faster here"),
        (Precision::Bf16, true) => (asked, "bf16"),
        (Precision::Bf16, false) if device.is_cpu() => {
            (asked, "bf16, although it is no faster than f32 here")
        }
        (Precision::Bf16, false) => (asked, "f32, since the card has no bf16"),
        (Precision::Tf32, true) => (asked, "tf32"),
        (Precision::Tf32, false) => (asked, "f32, since the device has no tf32"),
        _ if Tf32.is_native(device) => {
            (asked, "f32; train.precision = tf32 or bf16 is faster here")
        }
        _ => (asked, "f32"),
    };
    tracing::info!("precision: {told}");
    Ok(taken)
}
