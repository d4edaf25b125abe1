//! Schedules: what the base learning rate is multiplied by as a run goes on.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The course of the learning rate.
///
/// It has no method to advance it: it is asked about a step by number, and told each score once,
/// after that has been reduced over the ranks. So the number of devices cannot change it.
pub trait Schedule {
    /// The multiplier of the base rate at `step`, which counts from 1.
    fn factor(&self, step: u64) -> f64;

    /// Hears a validation's score, turned so that higher is better. It may be NaN.
    fn observe(&mut self, _merit: f64) {}

    /// Hears that the scores to come cannot be compared with the earlier ones.
    fn forget_scores(&mut self) {}

    /// What it has learnt from the scores.
    fn state(&self) -> Value {
        Value::Null
    }

    /// Takes up a saved state.
    fn restore(&mut self, _state: &Value) -> serde_json::Result<()> {
        Ok(())
    }
}

/// The base rate throughout.
#[derive(Clone, Copy, Debug, Default)]
pub struct Constant;

impl Schedule for Constant {
    fn factor(&self, _step: u64) -> f64 {
        1.0
    }
}

/// Lowers the rate when the score stops improving, as PyTorch's `ReduceLROnPlateau`.
#[derive(Clone, Debug)]
pub struct Plateau {
    patience: u64,
    reduction: f64,
    state: PlateauState,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct PlateauState {
    factor: f64,
    best: Option<f64>,
    without_progress: u64,
}

impl Plateau {
    /// The share of the best score by which another must beat it to count as progress.
    const THRESHOLD: f64 = 1e-4;

    /// Multiplies the rate by `reduction` after more than `patience` validations without progress.
    pub fn new(patience: u64, reduction: f64) -> Self {
        let state = PlateauState { factor: 1.0, best: None, without_progress: 0 };
        Self { patience, reduction, state }
    }
}

impl Schedule for Plateau {
    fn factor(&self, _step: u64) -> f64 {
        self.state.factor
    }

    fn observe(&mut self, merit: f64) {
        let state = &mut self.state;
        let beats = |best: f64| merit > best + best.abs() * Self::THRESHOLD;
        if merit.is_finite() && state.best.is_none_or(beats) {
            (state.best, state.without_progress) = (Some(merit), 0);
        } else if state.without_progress < self.patience {
            state.without_progress += 1;
        } else {
            (state.factor, state.without_progress) = (state.factor * self.reduction, 0);
        }
    }

    fn forget_scores(&mut self) {
        (self.state.best, self.state.without_progress) = (None, 0);
    }

    fn state(&self) -> Value {
        serde_json::json!(self.state)
    }

    fn restore(&mut self, state: &Value) -> serde_json::Result<()> {
        // Null is what a run that began on a schedule without state has saved.
        if !state.is_null() {
            self.state = PlateauState::deserialize(state)?;
        }
        Ok(())
    }
}
