//! Synthesis: following the flow from noise by Euler's method, with classifier-free guidance.

use std::f32::consts::FRAC_PI_2;

use candle_core::{Error::Msg, Result, Tensor};
use consort_ops::Tape;

use super::{F5, frames::Frames};

/// The times, in 32nds, that were found best for few steps (Zheng and others, "Accelerating
/// Flow-Matching-Based Text-to-Speech via Empirically Pruned Step Sampling").
const PRUNED: [&[u8]; 6] = [
    &[0, 2, 4, 8, 16, 32],
    &[0, 2, 4, 6, 8, 16, 32],
    &[0, 2, 4, 6, 8, 16, 24, 32],
    &[0, 2, 4, 6, 8, 12, 16, 20, 24, 28, 32],
    &[0, 2, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32],
    &[0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32],
];

/// How the flow is followed.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Solver {
    /// How often the model is run.
    pub steps: usize,
    /// How far the velocity is pushed from that without text and audio; 0 halves the work.
    pub guidance: f64,
    /// From -1, which crowds the steps at the start, to 0, which leaves them.
    pub sway: f64,
}

impl Solver {
    /// Euler's method with these settings.
    pub const fn new(steps: usize, guidance: f64, sway: f64) -> Self {
        Self { steps, guidance, sway }
    }

    /// The time before each step, and the end.
    pub fn times(&self) -> Vec<f32> {
        let pruned = PRUNED.iter().find(|grid| grid.len() == self.steps + 1);
        let time = |step: usize| {
            pruned.map_or(step as f32 / self.steps as f32, |it| f32::from(it[step]) / 32.0)
        };
        (0..=self.steps)
            .map(time)
            .map(|it| it + self.sway as f32 * ((FRAC_PI_2 * it).cos() - 1.0 + it))
            .collect()
    }
}

/// Speech to continue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Utterance {
    /// The log-mel frames that it begins with, `[frames, bands]`.
    pub prompt: Tensor,
    /// The tokens of those and of what is to follow.
    pub text: Vec<u32>,
    /// Standard normal noise for all its frames, `[frames, bands]`, which sets its length.
    pub noise: Tensor,
}

impl Utterance {
    /// Speech that begins with `prompt` and says all of `text`, in the frames of `noise`.
    pub fn new(prompt: Tensor, text: Vec<u32>, noise: Tensor) -> Self {
        Self { prompt, text, noise }
    }
}

impl F5 {
    /// The frames that follow each utterance's prompt, `[frames, bands]`.
    pub fn synthesize(&self, utterances: &[Utterance], solver: &Solver) -> Result<Vec<Tensor>> {
        let lens = utterances
            .iter()
            .map(|it| Ok([it.prompt.dim(0)?, it.noise.dim(0)?]))
            .collect::<Result<Vec<_>>>()?;
        let Some(padded) = lens.iter().map(|it| it[1]).max() else { return Ok(Vec::new()) };
        if solver.steps == 0 || lens.iter().any(|[prompt, all]| all <= prompt) {
            return Err(Msg(format!("{solver:?} cannot continue prompts to the lengths {lens:?}")));
        }
        let (tape, device, count) = (Tape::inference(), self.parameters.device(), utterances.len());
        let stacked = |part: fn(&Utterance) -> &Tensor| {
            let pad = |it: &Tensor| it.to_device(device)?.pad_with_zeros(0, 0, padded - it.dim(0)?);
            Tensor::stack(&utterances.iter().map(part).map(pad).collect::<Result<Vec<_>>>()?, 0)
        };
        // With guidance, each utterance is in the batch once more, without its text and its prompt.
        let copies = if solver.guidance == 0.0 { 1 } else { 2 };
        let (mut state, known) = (stacked(|it| &it.noise)?, stacked(|it| &it.prompt)?);
        let known = tape.trace(&known.pad_with_zeros(0, 0, (copies - 1) * count)?)?;
        let frames = Frames::new(
            Vec::from_iter(lens.iter().map(|it| it[1])).repeat(copies),
            padded,
            device,
        )?;
        let texts = Vec::from_iter(
            (0..copies * count).map(|at| (&utterances[at % count].text[..], at >= count)),
        );
        let (text, times) = (self.text.forward(&tape, &texts, &frames)?, solver.times());
        // For all steps at once, since one step alone would read these weights for a single row.
        let modulations = self.modulations(&tape, &times[..solver.steps])?;

        for (step, [now, next]) in times.array_windows().enumerate() {
            let own = modulations.iter().map(|all| all.narrow(0, step, 1));
            let noisy = tape.trace(&Tensor::cat(&vec![&state; copies], 0)?)?;
            let both = self
                .velocity([&noisy, &known, &text], &own.collect::<Result<Vec<_>>>()?, &frames)?
                .detach();
            let (told, untold) =
                (both.narrow(0, 0, count)?, both.narrow(0, (copies - 1) * count, count)?);
            let velocity = (&told + ((&told - untold)? * solver.guidance)?)?;
            state = (state + (velocity * f64::from(next - now))?)?;
        }
        lens.iter()
            .zip(0..)
            .map(|(&[prompt, all], index)| state.get(index)?.narrow(0, prompt, all - prompt))
            .collect()
    }
}
