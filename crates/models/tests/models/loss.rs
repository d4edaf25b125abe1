//! Tests of the losses and their gradients, on errors small enough to check by hand.

use candle_core::{Device, Tensor, Var};
use consort_models::{Trimming, WaveformLoss};
use consort_ops::Tape;

use crate::elements;

/// The loss of errors `[batch, stems, 1, 2]`, and its gradient times the number of elements.
fn evaluate<const STEMS: usize>(
    loss: WaveformLoss,
    errors: &[[[f32; 2]; STEMS]],
) -> (f64, Vec<f64>) {
    let flat = errors.as_flattened().as_flattened();
    let estimate = Var::from_slice(flat, (errors.len(), STEMS, 1, 2), &Device::Cpu).unwrap();
    let traced = Tape::recording().trace(&estimate).unwrap();
    let value = loss.mean(&traced, &estimate.zeros_like().unwrap()).unwrap();
    let gradient = value.clone().backward().unwrap().take(&estimate).unwrap();
    (elements(&value.detach())[0], elements(&(gradient * flat.len() as f64).unwrap()))
}

const COARSE: WaveformLoss = WaveformLoss::Masked(Trimming::coarse(0.95));

#[test]
fn plain_losses_are_means_over_every_sample() {
    let errors = [[[1.0, -3.0]], [[0.0, 2.0]]];
    assert_eq!(evaluate(WaveformLoss::Mse, &errors), (3.5, vec![2.0, -6.0, 0.0, 4.0]));
    assert_eq!(evaluate(WaveformLoss::L1, &errors), (1.5, vec![1.0, -1.0, 0.0, 1.0]));
}

#[test]
fn the_masked_loss_drops_each_stems_worst_but_keeps_it_in_the_count() {
    let errors = [[[1.0, 1.0], [5.0, 5.0]], [[3.0, 0.0], [2.0, 2.0]]];
    assert_eq!(evaluate(COARSE, &errors), (1.25, vec![2.0, 2.0, 0.0, 0.0, 0.0, 0.0, 4.0, 4.0]));

    let fine = WaveformLoss::Masked(Trimming::fine(0.5));
    assert_eq!(evaluate(fine, &[[[1.0, 4.0]], [[3.0, 2.0]]]), (1.25, vec![2.0, 0.0, 0.0, 4.0]));
}

#[test]
fn the_masked_loss_keeps_everything_rather_than_nothing() {
    for errors in [&[[[1.0, 3.0]]][..], &[[[1.0, 3.0]], [[3.0, 1.0]]]] {
        assert_eq!(evaluate(COARSE, errors), evaluate(WaveformLoss::Mse, errors));
    }
}

#[test]
fn the_mask_never_hides_a_nan_or_an_infinity() {
    for bad in [f32::NAN, f32::INFINITY] {
        assert!(!evaluate(COARSE, &[[[1.0, 1.0]], [[2.0, 2.0]], [[bad, 0.0]]]).0.is_finite());
    }
}

#[test]
fn the_relative_magnitude_loss_is_apollos_and_stays_bounded_on_silence() -> candle_core::Result<()>
{
    let chirp = |rate: f64| {
        let samples = (0..6000).map(|n| (f64::from(n * n) * rate).sin() as f32);
        Tensor::from_iter(samples, &Device::Cpu)?.reshape((1, 1, 2, 3000))
    };
    let loss = |estimate: Tensor, target: Tensor| {
        WaveformLoss::RelativeMagnitude
            .mean(&Tape::inference().trace(&estimate)?, &target)?
            .detach()
            .to_scalar::<f32>()
    };
    // The value of upstream's `freq_MAE`.
    let found = loss(((chirp(1e-4)? * 0.5)? + (chirp(3e-5)? * 0.1)?)?, chirp(1e-4)?)?;
    assert!((found - 0.561677).abs() < 1e-5, "{found}");
    assert!(loss((chirp(1e-4)? * 1e-4)?, chirp(0.0)?)? < 1.0);
    Ok(())
}
