//! What stands for the cards in a build without the `cuda` feature.

use candle_core::{Device, Tensor};

use super::{Card, Description, Memory, Traffic, Unavailable};

/// How many cards the driver shows.
pub fn count() -> Result<usize, Unavailable> {
    Err(Unavailable::Feature)
}

/// The card of this number. Every call gives the same device, whose one stream all threads share.
pub fn open(_number: usize) -> Result<Device, Unavailable> {
    Err(Unavailable::Feature)
}

/// `None` for a device that is no card.
pub fn describe(_device: &Device) -> Option<Description> {
    None
}

/// Waits for the card, and gives its unused memory back. `None` for a device that is no card.
pub fn memory(_device: &Device) -> Option<Memory> {
    None
}

/// `None` where it is not counted.
#[doc(hidden)]
pub fn traffic() -> Option<Traffic> {
    None
}

/// Copies a tensor to `device` without holding up what that is computing. Call it on a loader's
/// thread, since it returns when the copy is complete.
pub fn upload(tensor: &Tensor, device: &Device) -> candle_core::Result<Tensor> {
    tensor.to_device(device)
}

/// Makes what this thread has computed on `device` safe for another thread to compute with.
pub fn hand_over(device: &Device) -> candle_core::Result<()> {
    device.synchronize()
}

pub(super) fn card_of(_device: &Device) -> Option<&'static Card> {
    None
}

pub(crate) fn wait_for_cards() {}
