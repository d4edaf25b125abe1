//! The vocoder's training task: the generator's and the discriminators' losses, and validation.

use std::{cell::Cell, sync::Arc};

use candle_core::Tensor;
use consort_job::{DataTask, Examples, Files, Result, Validation};
use consort_models::{Discriminators, HifiGanMel, Judgement};
use consort_ops::{Distance, Parameters, Tape, Traced, error_means};
use consort_train::{Clip, Criterion, Loss, Metrics, Objective, Pass};

use super::{
    Config, InputKind, Model,
    examples::{Batch, Segments},
};
#[cfg(feature = "speech")]
use crate::recognition::errors::{self, Listener};

const DISCRIMINATORS: &str = "discriminators";
const MEL_ERROR: &str = "mel_error";
const CLIPS: usize = 3;

/// HiFi-GAN in training.
pub struct Gan {
    pub(super) model: Model,
    pub(super) discriminators: Discriminators,
    /// The parameters of the generator and of the discriminators.
    pub(super) parameters: Parameters,
    pub(super) input_mel: HifiGanMel,
    pub(super) loss_mel: HifiGanMel,
    #[cfg(feature = "speech")]
    pub(super) listener: Option<Listener>,
    pub(super) train: Arc<Segments>,
    pub(super) valid: Segments,
    /// The generator's output, kept from the discriminator loss for the generator loss if a step has one micro-batch.
    /// With several it is recomputed, since all their autograd graphs would otherwise be in memory at once.
    pub(super) generated: Cell<Option<Traced>>,
}

fn spectrogram(mel: &HifiGanMel, batch: &Batch) -> Result<Tensor> {
    Ok(mel.forward(&Tape::inference().trace(&batch.audio)?)?.detach())
}

impl Gan {
    fn generate(&self, tape: &Tape, batch: &Batch) -> Result<Traced> {
        let input =
            batch.features.clone().map_or_else(|| spectrogram(&self.input_mel, batch), Ok)?;
        Ok(self.model.network().forward(&tape.trace(&input)?)?)
    }

    fn mel_error(&self, generated: &Traced, batch: &Batch) -> Result<Traced> {
        let target = spectrogram(&self.loss_mel, batch)?.reshape((1, ()))?;
        let found = self.loss_mel.forward(generated)?.reshape(target.dims())?;
        Ok(error_means(&found, &target, Distance::Absolute)?)
    }

    fn judge(&self, pass: &Pass, generated: &Traced, batch: &Batch) -> Result<Vec<Judgement>> {
        let real = generated.tape().trace(&batch.audio)?;
        Ok(pass.precision.scope(|| self.discriminators.judge(&real, generated))?)
    }

    fn discriminators_loss(&self, pass: &Pass, batch: &Batch) -> Result<Loss> {
        let variables = self.model.network().parameters().iter().map(|it| &it.var);
        let is_kept = pass.micro_batches == 1;
        let tape = if is_kept { Tape::recording_for(variables) } else { Tape::inference() };
        let generated = pass.precision.scope(|| self.generate(&tape, batch))?;
        let judgements = self.judge(pass, &pass.trace(&generated.detach())?, batch)?;
        self.generated.set((pass.micro_batches == 1).then_some(generated));
        let sum = Judgement::total(&judgements, Judgement::discriminator_loss)?;
        Ok(Loss::mean_of(sum, batch.audio.dim(0)?))
    }

    fn generator_loss(&self, pass: &Pass, batch: &Batch) -> Result<Loss> {
        let anew = || pass.precision.scope(|| self.generate(pass, batch));
        let generated = self.generated.take().map_or_else(anew, Ok)?;
        let (judgements, weights) = (self.judge(pass, &generated, batch)?, &self.model.config.loss);
        let adversarial = Judgement::total(&judgements, Judgement::adversarial_loss)?;
        let features = Judgement::total(&judgements, Judgement::feature_distances)?;
        let mel = self.mel_error(&generated, batch)?.reshape(&[])?;
        let sum =
            adversarial.add(&features.times(weights.features)?)?.add(&mel.times(weights.mel)?)?;
        let terms = [("adversarial", adversarial), ("features", features), ("mel", mel)];
        let loss = Loss::mean_of(sum, batch.audio.dim(0)?);
        Ok(terms.iter().fold(loss, |loss, (name, term)| loss.with_term(name, &term.detach())))
    }

    fn resynthesize(&self, item: usize) -> Result<(Batch, Traced)> {
        let whole = self.valid.whole(item)?.value;
        let batch = self.valid.collate(vec![whole], &[], self.parameters.device())?;
        let generated = self.generate(&Tape::inference(), &batch)?;
        Ok((batch, generated))
    }
}

impl DataTask for Gan {
    type Examples = Segments;

    fn examples(&self) -> Arc<Segments> {
        self.train.clone()
    }

    fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    fn loss(&self, pass: &Pass, batch: &Batch) -> Result<Loss> {
        match pass.objective {
            DISCRIMINATORS => self.discriminators_loss(pass, batch),
            _ => self.generator_loss(pass, batch),
        }
    }

    fn objectives(&self) -> Vec<Objective<'static>> {
        vec![
            Objective::new(DISCRIMINATORS, &["mpd.*", "msd.*"]),
            Objective::new("generator", &["generator.*"]),
        ]
    }

    fn inputs(&self, batch: &Batch) -> Vec<(String, Tensor)> {
        let features = batch.features.clone().map(|features| ("features".into(), features));
        [("audio".into(), batch.audio.clone())].into_iter().chain(features).collect()
    }

    fn files(&self) -> Files<'_> {
        Files::new(self.train.files(), self.valid.files())
    }

    fn describe(&self) {
        let Config { audio, batch, input, encoder, trainer, .. } = &self.model.config;
        let [size, extra] = [self.model.network().parameters(), self.discriminators.parameters()]
            .map(|it| it.trainable_elements() as f64 / 1e6);
        tracing::info!(
            "model: {size:.2} million parameters, and {extra:.2} million in the discriminators"
        );
        match input.kind {
            Some(InputKind::Features) => {
                tracing::info!("input: layer {} of {}", encoder.layer, encoder.weights.display())
            }
            _ => tracing::info!("input: spectrograms of {} bands", audio.n_mels),
        }
        let [(train, _), (valid, _)] = [self.train.identity(), self.valid.identity()];
        tracing::info!("data: {train} to train on, {valid} to validate on");
        let (steps, per_epoch) =
            (trainer.train.steps, self.train.items() as f64 / batch.global as f64);
        tracing::info!("steps: {steps}, or {:.1} epochs", steps as f64 / per_epoch);
    }
}

impl Validation for Gan {
    fn items(&self) -> usize {
        self.valid.items()
    }

    fn cost(&self, item: usize) -> u64 {
        self.valid.frames_of(item) as u64
    }

    fn name(&self, item: usize) -> String {
        self.valid.name(item)
    }

    fn fingerprint(&self) -> u64 {
        self.valid.identity().1
    }

    fn score(&self, item: usize) -> Result<Metrics> {
        let (batch, generated) = self.resynthesize(item)?;
        let error = self.mel_error(&generated, &batch)?.detach().to_vec1::<f32>()?[0];
        let scores = Metrics::from([(MEL_ERROR.into(), error.into())]);
        #[cfg(feature = "speech")]
        if let Some(listener) = &self.listener {
            let (rate, made) =
                (self.model.config.audio.sample_rate, generated.detach().flatten_all()?.to_vec1()?);
            let original = batch.audio.flatten_all()?.to_vec1()?;
            let rates = listener.score(
                (item, None),
                |whisper| whisper.transcribe(&original, rate, None),
                (&made, rate),
            )?;
            return Ok(scores.into_iter().chain(rates).collect());
        }
        Ok(scores)
    }

    #[cfg(feature = "speech")]
    fn revise_means(&self, means: &mut Metrics, by_item: &[Metrics]) {
        errors::pool(means, by_item);
    }

    fn criterion(&self) -> Criterion {
        Criterion::Lowest(MEL_ERROR.into())
    }

    fn clips(&self) -> Result<Vec<Clip>> {
        let (count, mut clips) = (CLIPS.min(self.valid.items()), Vec::new());
        for item in (0..count).map(|clip| clip * self.valid.items() / count) {
            let (batch, generated) = self.resynthesize(item)?;
            for (kind, audio) in [("generated", generated.detach()), ("original", batch.audio)] {
                let name = format!("{}/{kind}", self.valid.name(item));
                clips.push(Clip::new(name, self.model.config.audio.sample_rate, audio.to_vec2()?));
            }
        }
        Ok(clips)
    }
}
