//! F5-TTS's training task: the flow-matching loss, and validation.

use std::sync::Arc;

use candle_core::{Device, Tensor};
use consort_data::{Key, Sampler};
use consort_job::{DataTask, Examples, Files, Result, Validation, doctor::Audit};
use consort_models::{Dropped, F5, Utterance};
use consort_ops::{Parameters, Tape};
use consort_train::{Loss, Metrics, Pass};

use super::{
    Config, Model, Vocoder,
    examples::{Batch, Clips, Flow, MIN_SPAN},
    texts,
};
use crate::{
    adapters,
    recognition::errors::{self, Listener},
};

/// F5-TTS in training.
pub struct Synthesis {
    pub(super) model: Model,
    pub(super) train: Arc<Clips>,
    pub(super) valid: Clips,
    pub(super) vocoder: Vocoder,
    pub(super) listener: Option<Listener>,
}

impl Synthesis {
    /// A validation example, which is identical at every validation and for every seed.
    fn validation_example(&self, item: usize) -> Result<Flow> {
        let mut flow = self.valid.example(Key::new(0, 0, item).with_item(item))?.value;
        flow.clip.dropped = Dropped::Nothing;
        Ok(flow)
    }

    /// Speaks the clip's text at the clip's length, and scores what Whisper hears. It has no prompt to copy from.
    fn error_rates(&self, item: usize, Flow { mel, noise, clip, .. }: &Flow) -> Result<Metrics> {
        let Some(listener) = &self.listener else { return Ok(Metrics::new()) };
        let utterance = Utterance::new(mel.narrow(0, 0, 0)?, clip.text.clone(), noise.clone());
        let spoken =
            self.vocoder.decode(&self.model.synthesize(utterance, &self.model.precision())?)?;
        let (original, rate) = (&self.valid.clips[item], self.model.format().sample_rate);
        listener.score(
            (item, Some(&original.text)),
            |whisper| whisper.transcribe_file(&original.file),
            (&spoken, rate),
        )
    }
}

impl DataTask for Synthesis {
    type Examples = Clips;

    fn examples(&self) -> Arc<Clips> {
        self.train.clone()
    }

    fn parameters(&self) -> &Parameters {
        self.model.network().parameters()
    }

    fn loss(&self, pass: &Pass, Batch { flow, keys }: &Batch) -> Result<Loss> {
        let tape = pass.with_examples(keys).recomputing(self.model.config.batch.recompute);
        let velocity = pass.precision.scope(|| self.model.network().predict(&tape, flow))?;
        Ok(Loss::sum_of(F5::loss_sum(&velocity, flow)?, flow.span_frames() as f64, keys.len()))
    }

    fn frozen(&self) -> Vec<String> {
        adapters::frozen(&self.model.config.lora, self.parameters())
    }

    fn audit(&self, audit: &mut Audit) -> Result<()> {
        audit.recordings(&self.files())?;
        let clips = Vec::from_iter(self.train.clips.iter().chain(&self.valid.clips));
        match &self.listener {
            Some(listener) => texts::check(&listener.recognizer, &clips, audit)?,
            None => audit.notes.push(
                "the texts are not checked against the audio; add --whisper base for that".into(),
            ),
        }
        Ok(())
    }

    fn inputs(&self, batch: &Batch) -> Vec<(String, Tensor)> {
        vec![("spectrogram".into(), batch.flow.mels.clone())]
    }

    fn files(&self) -> Files<'_> {
        let [train, valid] =
            [&*self.train, &self.valid].map(|set| set.clips.iter().map(|it| &it.file));
        Files::new(train, valid)
    }

    fn describe(&self) {
        let (Config { batch, trainer, .. }, clips) = (&self.model.config, &self.train.clips);
        let millions = self.parameters().trainable_elements() as f64 / 1e6;
        let tokens = self.model.vocabulary().tokens().len();
        tracing::info!("model: {millions:.2} million parameters, {tokens} tokens");
        adapters::describe(&self.model.config.lora, self.parameters());
        let minutes = clips.iter().map(|clip| clip.file.duration_secs()).sum::<f64>() / 60.0;
        let (count, valid) = (clips.len(), self.valid.clips.len());
        tracing::info!(
            "data: {count} clips ({minutes:.1} min) to train on, {valid} to validate on"
        );
        let Some(buckets) = &self.train.buckets else { return };

        let (steps, mut padded) = (buckets.steps_per_pass(), 0);
        for plan in (1..=steps).map(|step| buckets.plan(step)) {
            for keys in plan.share(0, 1) {
                let lens = keys.iter().filter_map(|key| Some(clips[key.item()?].frames));
                padded += keys.len() * lens.max().unwrap_or(0);
            }
        }
        let padding =
            100.0 * (1.0 - clips.iter().map(|it| it.frames).sum::<usize>() as f64 / padded as f64);
        let (passes, frames) = (batch.passes.unwrap_or(1), batch.frames);
        tracing::info!(
            "batch: {passes} × at most {frames} frames per step, with {padding:.1}% padding"
        );
        let (total, epochs) = (trainer.train.steps, trainer.train.steps as f64 / steps as f64);
        tracing::info!("steps: {total}, or {epochs:.1} epochs of {steps}");
    }
}

impl Validation for Synthesis {
    fn items(&self) -> usize {
        self.valid.clips.len()
    }

    fn cost(&self, item: usize) -> u64 {
        self.valid.clips[item].frames as u64
    }

    fn name(&self, item: usize) -> String {
        self.valid.clips[item].name()
    }

    fn fingerprint(&self) -> u64 {
        let clips = self.valid.identity().1;
        let with = |listener: &Listener| {
            Key::new(clips, 0, 0).stage(&listener.recognizer.identity).value()
        };
        self.listener.as_ref().map_or(clips, with)
    }

    fn score(&self, item: usize) -> Result<Metrics> {
        let example = self.validation_example(item)?;
        let mut scores = self.error_rates(item, &example)?;
        let flow = self.valid.collate(vec![example], &[], self.parameters().device())?.flow;
        let predict = || self.model.network().predict(&Tape::inference(), &flow);
        let velocity = match self.model.config.synthesis.precision {
            Some(_) => self.model.precision().scope(predict),
            None => predict(),
        };
        let sum = F5::loss_sum(&velocity?, &flow)?;
        let mean = f64::from(sum.detach().to_scalar::<f32>()?) / flow.span_frames() as f64;
        scores.insert("loss".into(), mean);
        Ok(scores)
    }

    fn revise_means(&self, means: &mut Metrics, by_item: &[Metrics]) {
        errors::pool(means, by_item);
    }

    /// Synthesises the first clips, each prompted with its opening 30%, the most that training leaves unmasked.
    fn clips(&self) -> Result<Vec<consort_train::Clip>> {
        let (synthesis, mut clips) = (&self.model.config.synthesis, Vec::new());
        for item in 0..synthesis.samples.min(self.valid.clips.len()) {
            let Flow { mel, noise, clip, .. } = self.validation_example(item)?;
            let prompt = mel.narrow(0, 0, ((1.0 - MIN_SPAN) * clip.frames as f64) as usize)?;
            let utterance = Utterance::new(prompt.clone(), clip.text, noise);
            let rest = self.model.synthesize(utterance, &self.model.precision())?;
            let spoken = Tensor::cat(&[prompt, rest.to_device(&Device::Cpu)?], 0)?;
            for (kind, mel) in [("spoken", spoken), ("original", mel)] {
                let name = format!("{}/{kind}", self.name(item));
                let (rate, audio) = (self.model.format().sample_rate, self.vocoder.decode(&mel)?);
                clips.push(consort_train::Clip::new(name, rate, vec![audio]));
            }
        }
        Ok(clips)
    }
}
