//! F5-TTS's training objective: conditional flow matching along a straight path from noise to the spectrogram.

use std::ops::Range;

use candle_core::{Error::Msg, Result, Tensor};
use consort_ops::{Distance, ScaleShift, Tape, Traced, error_means, scale_shift};

use super::{
    F5,
    frames::{Frames, Mask},
};

/// The conditioning that is dropped for a clip in training, for classifier-free guidance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dropped {
    /// The model gets the text and the frames outside the masked span.
    Nothing,
    /// The model gets only the text.
    Audio,
    /// The model gets neither audio nor text.
    AudioAndText,
}

/// One clip of a [`FlowBatch`], with its randomly drawn flow time, masked span and dropped conditioning.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FlowClip {
    /// The number of frames, without padding.
    pub frames: usize,
    /// The token ids. Tokens beyond the number of frames are cut off.
    pub text: Vec<u32>,
    /// The flow time, from 0 (noise) to 1 (data).
    pub time: f32,
    /// The masked frames that the model must fill in.
    pub span: Range<usize>,
    /// The conditioning that is dropped.
    pub dropped: Dropped,
}

impl FlowClip {
    /// Creates a clip with no conditioning dropped.
    pub fn new(frames: usize, text: Vec<u32>, time: f32, span: Range<usize>) -> Self {
        Self { frames, text, time, span, dropped: Dropped::Nothing }
    }
}

/// The input of one forward pass.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FlowBatch {
    /// The log-mel spectrograms, `[clips, frames, bands]`, padded with anything finite.
    pub mels: Tensor,
    /// Standard normal noise of the same shape.
    pub noise: Tensor,
    /// One entry per row of `mels`.
    pub clips: Vec<FlowClip>,
}

impl FlowBatch {
    /// Creates a batch from its spectrograms, noise and per-clip draws.
    pub fn new(mels: Tensor, noise: Tensor, clips: Vec<FlowClip>) -> Self {
        Self { mels, noise, clips }
    }

    /// The number of masked frames, which the loss covers.
    pub fn span_frames(&self) -> usize {
        self.clips.iter().map(|clip| clip.span.len()).sum()
    }
}

impl F5 {
    /// Predicts the flow's velocity, `[clips, frames, bands]`.
    pub fn predict(&self, tape: &Tape, batch: &FlowBatch) -> Result<Traced> {
        self.predict_on(&self.adapters.on(tape), batch)?.on(tape)
    }

    fn predict_on(&self, tape: &Tape, batch: &FlowBatch) -> Result<Traced> {
        let (FlowBatch { mels, noise, clips }, (count, padded, _)) = (batch, batch.mels.dims3()?);
        let fits = |clip: &FlowClip| (clip.span.end.max(1)..=padded).contains(&clip.frames);
        if clips.len() != count || noise.dims() != mels.dims() || !clips.iter().all(fits) {
            return Err(Msg(format!("noise {noise:?} or {clips:?} do not match {mels:?}")));
        }
        let frames =
            Frames::new(clips.iter().map(|clip| clip.frames).collect(), padded, mels.device())?;
        let times = Vec::from_iter(clips.iter().map(|clip| clip.time));
        let (path, t) =
            (tape.trace(&(mels - noise)?)?, tape.trace(&Tensor::new(&times[..], mels.device())?)?);
        let noisy =
            scale_shift(&path, 0, ScaleShift::default().scale(&t).residual(&tape.trace(noise)?))?;
        let is_known = |clip: usize, frame| {
            clips[clip].dropped == Dropped::Nothing && !clips[clip].span.contains(&frame)
        };
        let known = Mask::new(frames.dims, mels.device(), is_known)?.apply(&tape.trace(mels)?)?;
        let texts = Vec::from_iter(
            clips.iter().map(|clip| (&clip.text[..], clip.dropped == Dropped::AudioAndText)),
        );
        let text = self.text.forward(tape, &texts, &frames)?;
        self.velocity([&noisy, &known, &text], &self.modulations(tape, &times)?, &frames)
    }

    /// The sum of per-frame mean squared errors over the masked spans. Divide by [`FlowBatch::span_frames`].
    pub fn loss_sum(velocity: &Traced, batch: &FlowBatch) -> Result<Traced> {
        let (count, padded, _) = batch.mels.dims3()?;
        let errors = error_means(velocity, &(&batch.mels - &batch.noise)?, Distance::Squared)?;
        let spans = Mask::new([count, padded], velocity.device(), |clip, frame| {
            batch.clips[clip].span.contains(&frame)
        })?;
        spans.apply(&errors)?.map(|errors| errors.sum(1)?.sum_all())
    }
}
