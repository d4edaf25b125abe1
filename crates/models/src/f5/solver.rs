//! F5-TTS sampling: integrating the flow from noise with Euler steps and classifier-free guidance.

use std::f32::consts::FRAC_PI_2;

use candle_core::{Error::Msg, Result, Tensor};
use consort_ops::Tape;

use super::{F5, frames::Frames};

/// Time grids for low step counts, in 32nds (Zheng and others, "Accelerating Flow-Matching-Based Text-to-Speech via
/// Empirically Pruned Step Sampling").
const PRUNED: [&[u8]; 6] = [
    &[0, 2, 4, 8, 16, 32],
    &[0, 2, 4, 6, 8, 16, 32],
    &[0, 2, 4, 6, 8, 16, 24, 32],
    &[0, 2, 4, 6, 8, 12, 16, 20, 24, 28, 32],
    &[0, 2, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32],
    &[0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32],
];

/// The settings of the ODE solver.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Solver {
    /// The number of Euler steps.
    pub steps: usize,
    /// The strength of classifier-free guidance. 0 disables it, which halves the work.
    pub guidance: f64,
    /// The sway sampling coefficient, from -1 (more steps near the start) to 0 (no change).
    pub sway: f64,
}

impl Solver {
    /// Creates an Euler solver.
    pub const fn new(steps: usize, guidance: f64, sway: f64) -> Self {
        Self { steps, guidance, sway }
    }

    /// The flow time at the start of each step, followed by the end time.
    pub fn times(&self) -> Vec<f32> {
        let pruned = PRUNED.iter().find(|grid| grid.len() == self.steps + 1);
        let time = |step: usize| {
            pruned.map_or(step as f32 / self.steps as f32, |grid| f32::from(grid[step]) / 32.0)
        };
        (0..=self.steps)
            .map(time)
            .map(|time| time + self.sway as f32 * ((FRAC_PI_2 * time).cos() - 1.0 + time))
            .collect()
    }
}

/// One synthesis request: a spoken prompt for the model to continue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Utterance {
    /// The prompt's log-mel spectrogram, `[frames, bands]`.
    pub prompt: Tensor,
    /// The token ids of the prompt's transcript, followed by those of the text to speak.
    pub text: Vec<u32>,
    /// Standard normal noise for the prompt and its continuation, `[frames, bands]`. It sets the total length.
    pub noise: Tensor,
}

impl Utterance {
    /// Creates an utterance that starts with `prompt`, says all of `text`, and is as long as `noise`.
    pub fn new(prompt: Tensor, text: Vec<u32>, noise: Tensor) -> Self {
        Self { prompt, text, noise }
    }
}

impl F5 {
    /// Generates the log-mel frames that follow each utterance's prompt, `[frames, bands]`.
    pub fn synthesize(&self, utterances: &[Utterance], solver: &Solver) -> Result<Vec<Tensor>> {
        let continuation = |(frames, utterance): (Tensor, &Utterance)| {
            let known = utterance.prompt.dim(0)?;
            frames.narrow(0, known, frames.dim(0)? - known)
        };
        self.fill_in(utterances, solver)?.into_iter().zip(utterances).map(continuation).collect()
    }

    /// Generates all frames of each utterance, `[frames, bands]`. Frames of zeros in a prompt are gaps to fill in; the
    /// result's other frames within the prompt mean nothing.
    pub fn fill_in(&self, utterances: &[Utterance], solver: &Solver) -> Result<Vec<Tensor>> {
        let lens = utterances
            .iter()
            .map(|it| Ok([it.prompt.dim(0)?, it.noise.dim(0)?]))
            .collect::<Result<Vec<_>>>()?;
        let Some(padded) = lens.iter().map(|it| it[1]).max() else { return Ok(Vec::new()) };
        if solver.steps == 0 || lens.iter().any(|[prompt, total]| total <= prompt) {
            let rule =
                "synthesis needs at least one step, and more noise frames than prompt frames";
            return Err(Msg(format!("{rule}; got {solver:?} and [prompt, noise] = {lens:?}")));
        }
        let (tape, device, count) =
            (self.adapters.on(&Tape::inference()), self.parameters.device(), utterances.len());
        let stacked = |part: fn(&Utterance) -> &Tensor| {
            let pad = |it: &Tensor| it.to_device(device)?.pad_with_zeros(0, 0, padded - it.dim(0)?);
            Tensor::stack(&utterances.iter().map(part).map(pad).collect::<Result<Vec<_>>>()?, 0)
        };
        // With guidance, the batch holds a second, unconditional copy of each utterance.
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
        // The adaptive layer norm parameters of all steps are computed at once, so their layers run only once.
        let modulations = self.modulations(&tape, &times[..solver.steps])?;

        for (step, [now, next]) in times.array_windows().enumerate() {
            let row = modulations.iter().map(|rows| rows.narrow(0, step, 1));
            let noisy = tape.trace(&Tensor::cat(&vec![&state; copies], 0)?)?;
            let both = self
                .velocity([&noisy, &known, &text], &row.collect::<Result<Vec<_>>>()?, &frames)?
                .detach();
            let (cond, uncond) =
                (both.narrow(0, 0, count)?, both.narrow(0, (copies - 1) * count, count)?);
            let velocity = (&cond + ((&cond - uncond)? * solver.guidance)?)?;
            state = (state + (velocity * f64::from(next - now))?)?;
        }
        lens.iter().zip(0..).map(|(&[_, end], index)| state.get(index)?.narrow(0, 0, end)).collect()
    }
}
