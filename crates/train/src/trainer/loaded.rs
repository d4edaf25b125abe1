//! What the ranks tell each other of the data that they have loaded for a step.

use serde::{Deserialize, Serialize};

use crate::{StepBatches, exchange::Float};

/// The facts of one rank, or of all ranks together.
#[derive(Serialize, Deserialize)]
pub(super) struct Loaded {
    pub(super) fingerprint: u64,
    /// The first rank whose fingerprint is not rank 0's.
    pub(super) odd_rank: Option<usize>,
    /// The number of micro-batches of each rank.
    pub(super) counts: Vec<usize>,
    pub(super) audio_secs: Option<Float>,
    /// The longest wait for the loader, in seconds.
    pub(super) wait: f64,
}

impl Loaded {
    pub(super) fn of<B>(batches: &StepBatches<B>, wait: f64) -> Self {
        let (fingerprint, audio_secs) = (batches.fingerprint, batches.audio_secs.map(Float::new));
        Self {
            fingerprint,
            odd_rank: None,
            counts: vec![batches.micro_batches.len()],
            audio_secs,
            wait,
        }
    }

    pub(super) fn join(ranks: Vec<Self>) -> Self {
        let audio_secs: Option<f64> =
            ranks.iter().map(|rank| rank.audio_secs.map(Float::get)).sum();
        Self {
            fingerprint: ranks[0].fingerprint,
            odd_rank: ranks.iter().position(|rank| rank.fingerprint != ranks[0].fingerprint),
            counts: ranks.iter().flat_map(|rank| rank.counts.iter().copied()).collect(),
            // Rounded to the microsecond, since the last bits depend on how the ranks share the examples.
            audio_secs: audio_secs.map(|secs| Float::new((secs * 1e6).round() / 1e6)),
            wait: ranks.iter().map(|rank| rank.wait).fold(0.0, f64::max),
        }
    }
}
