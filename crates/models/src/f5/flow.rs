//! Training by conditional flow matching: along a straight line from noise to the spectrogram.

use std::ops::Range;

use candle_core::{Error::Msg, Result, Tensor};
use consort_ops::{Distance, ScaleShift, Tape, Traced, error_means, scale_shift};

use super::{
    F5,
    frames::{Frames, Mask},
};

/// What the model is not told of a clip, so that it also learns the flow that guidance steers from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dropped {
    /// It has the text and the frames outside the span.
    Nothing,
    /// It has only the text.
    Audio,
    /// It has neither.
    AudioAndText,
}

/// One clip of a [`FlowBatch`], with its random draws.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FlowClip {
    /// Its frames, without padding.
    pub frames: usize,
    /// Its tokens. Any beyond its frames are cut off.
    pub text: Vec<u32>,
    /// How far along the way from noise it is, from 0 to 1.
    pub time: f32,
    /// The frames that are to be filled in.
    pub span: Range<usize>,
    /// What is withheld.
    pub dropped: Dropped,
}

impl FlowClip {
    /// One of which nothing is withheld.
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
    /// One for each.
    pub clips: Vec<FlowClip>,
}

impl FlowBatch {
    /// The clips whose spectrograms are `mels`, on their way from `noise`.
    pub fn new(mels: Tensor, noise: Tensor, clips: Vec<FlowClip>) -> Self {
        Self { mels, noise, clips }
    }

    /// The frames that the loss is over.
    pub fn span_frames(&self) -> usize {
        self.clips.iter().map(|clip| clip.span.len()).sum()
    }
}

impl F5 {
    /// The velocity that it predicts, `[clips, frames, bands]`.
    pub fn predict(&self, tape: &Tape, batch: &FlowBatch) -> Result<Traced> {
        let (FlowBatch { mels, noise, clips }, (count, padded, _)) = (batch, batch.mels.dims3()?);
        let fits = |clip: &FlowClip| (clip.span.end.max(1)..=padded).contains(&clip.frames);
        if clips.len() != count || noise.dims() != mels.dims() || !clips.iter().all(fits) {
            return Err(Msg(format!("{noise:?} and the clips {clips:?} do not fit {mels:?}")));
        }
        let frames =
            Frames::new(clips.iter().map(|clip| clip.frames).collect(), padded, mels.device())?;
        let times = Vec::from_iter(clips.iter().map(|clip| clip.time));
        let (way, shares) =
            (tape.trace(&(mels - noise)?)?, tape.trace(&Tensor::new(&times[..], mels.device())?)?);
        let noisy = scale_shift(
            &way,
            0,
            ScaleShift::default().scale(&shares).residual(&tape.trace(noise)?),
        )?;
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

    /// The mean squared error of each frame of the spans, summed over [`FlowBatch::span_frames`].
    pub fn loss_sum(velocity: &Traced, batch: &FlowBatch) -> Result<Traced> {
        let (count, padded, _) = batch.mels.dims3()?;
        let errors = error_means(velocity, &(&batch.mels - &batch.noise)?, Distance::Squared)?;
        let spans = Mask::new([count, padded], velocity.device(), |clip, frame| {
            batch.clips[clip].span.contains(&frame)
        })?;
        spans.apply(&errors)?.map(|errors| errors.sum(1)?.sum_all())
    }
}
