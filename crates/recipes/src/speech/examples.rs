//! F5-TTS's training examples, with their random masks and noise, and their micro-batches.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use consort_data::{BucketSampler, Key, Monitor, Plan, Sampler};
use consort_job::{Error, Example, Examples, Result};
use consort_models::{Dropped, FlowBatch, FlowClip, LogMel, MelConfig};
use consort_ops::gpu;

use super::{
    BatchConfig, Config, Model, Vocabulary,
    clips::Clip,
    model::{noise, spectrogram},
};

/// The smallest fraction of a clip that is masked for infilling.
pub(super) const MIN_SPAN: f64 = 0.7;
/// `[P(drop audio and text conditioning), P(drop audio, given that text is kept)]`, for classifier-free guidance.
const DROPS: [f64; 2] = [0.2, 0.3];

/// A training or validation set, with the vocabulary and mel transform that turn its clips into examples.
pub struct Clips {
    pub(super) clips: Vec<Clip>,
    /// The length-bucketed sampler; `None` for a validation set.
    pub(super) buckets: Option<Arc<BucketSampler>>,
    batch: BatchConfig,
    vocabulary: Vocabulary,
    mel: LogMel,
    sample_rate: u32,
    bands: usize,
}

/// One flow-matching example: a clip's spectrogram, with its sampled noise, time and mask.
#[derive(Clone)]
pub struct Flow {
    pub(super) mel: Tensor,
    pub(super) noise: Tensor,
    pub(super) clip: FlowClip,
    /// The clip's index in its dataset.
    item: usize,
}

/// A micro-batch, with each clip's dropout seed.
pub struct Batch {
    pub(super) flow: FlowBatch,
    pub(super) keys: Vec<u64>,
}

impl Clips {
    pub(super) fn new(clips: Vec<Clip>, buckets: Option<BucketSampler>, model: &Model) -> Self {
        let (Config { batch, audio, .. }, buckets) = (model.config.clone(), buckets.map(Arc::new));
        let (vocabulary, mel) = (model.vocabulary().clone(), model.mel.clone());
        let MelConfig { sample_rate, n_mels: bands, .. } = audio;
        Self { clips, buckets, batch, vocabulary, mel, sample_rate, bands }
    }

    fn audio(&self, item: usize) -> Result<Vec<f32>> {
        let (file, rate) = (&self.clips[item].file, self.sample_rate);
        Ok(file.read_mono(rate, 0, file.frames_at(rate) as usize)?)
    }

    /// Returns `[n, frames]`: a full micro-batch seen as `n` equal examples, which is the unit of `batch.micro`.
    /// `frames` is the longest clip's length, reduced so that `n * frames` is about the micro-batch's frame limit.
    fn unit(&self) -> [usize; 2] {
        let longest = self.longest();
        let frames =
            (self.batch.frames as usize).min(longest * self.batch.max_clips.min(self.clips.len()));
        let most = frames.div_ceil(longest).max(1);
        [most, frames.div_ceil(most)]
    }

    fn longest(&self) -> usize {
        self.clips.iter().map(|clip| clip.frames).max().unwrap_or(1)
    }
}

impl Examples for Clips {
    type Value = Flow;
    type Batch = Batch;

    fn items(&self) -> usize {
        self.clips.len()
    }

    /// Every random draw is per clip, so none depends on the rest of the batch.
    fn example(&self, key: Key) -> Result<Example<Flow>> {
        let item = key.item().unwrap_or_default();
        let (Clip { file, frames, tokens, .. }, audio) = (&self.clips[item], self.audio(item)?);
        let mel = Monitor::stage("the spectrogram", None, || spectrogram(&self.mel, audio))?;
        let uniform = |name| (key.stage(name).value() >> 11) as f64 / (1u64 << 53) as f64;
        let len =
            ((MIN_SPAN + (1.0 - MIN_SPAN) * uniform("span")) * *frames as f64).max(1.0) as usize;
        let start = (uniform("start") * (frames - len) as f64) as usize;
        let dropped = match (uniform("both") < DROPS[0], uniform("audio") < DROPS[1]) {
            (true, _) => Dropped::AudioAndText,
            (false, true) => Dropped::Audio,
            (false, false) => Dropped::Nothing,
        };
        let (text, time) = (self.vocabulary.ids(tokens), uniform("time") as f32);
        let mut clip = FlowClip::new(*frames, text, time, start..start + len);
        clip.dropped = dropped;
        let noise = noise(key.stage("noise").value(), *frames, self.bands)?;
        let (origin, audio_secs) = (file.path().display().to_string(), Some(file.duration_secs()));
        Ok(Example { value: Flow { noise, mel, clip, item }, origin, audio_secs })
    }

    fn collate(&self, flows: Vec<Flow>, keys: &[Key], device: &Device) -> Result<Batch> {
        let longest = flows.iter().map(|it| it.clip.frames).max().unwrap_or(0);
        let stacked = |part: fn(&Flow) -> &Tensor| {
            let padded =
                flows.iter().map(|it| part(it).pad_with_zeros(0, 0, longest - it.clip.frames));
            gpu::upload(&Tensor::stack(&padded.collect::<Result<Vec<_>, _>>()?, 0)?, device)
        };
        let (mels, noise) = (stacked(|it| &it.mel)?, stacked(|it| &it.noise)?);
        let flow = FlowBatch::new(mels, noise, flows.into_iter().map(|flow| flow.clip).collect());
        Ok(Batch { flow, keys: keys.iter().map(|key| key.stage("model").value()).collect() })
    }

    fn sounds(&self, flow: &Flow) -> Result<Vec<consort_train::Clip>> {
        Ok(vec![consort_train::Clip::new("clip", self.sample_rate, vec![self.audio(flow.item)?])])
    }

    fn sampler(&self, _: u64, _: usize, micro: usize) -> Result<Arc<dyn Sampler>> {
        let only_scored = || Error::Failed("a validation set has no sampler".into());
        let buckets = self.buckets.clone().ok_or_else(only_scored)?;
        let [most, frames] = self.unit();
        let lengths = self.clips.iter().map(|clip| clip.frames).collect();
        let cut = Splitter { buckets: buckets.clone(), lengths, frames: micro * frames };
        Ok(if micro < most { Arc::new(cut) } else { buckets })
    }

    fn identity(&self) -> (String, u64) {
        let with = |key: Key, clip: &Clip| {
            key.stage(&clip.name()).index(clip.frames).stage(&clip.tokens.concat())
        };
        let hash = self.clips.iter().fold(Key::new(0, 0, 0), with).value();
        (format!("{} clips", self.clips.len()), hash)
    }

    fn batch_size(&self) -> Option<[usize; 2]> {
        Some([self.batch.passes.unwrap_or(1), 1].map(|passes| passes * self.unit()[0]))
    }

    fn lengths(&self) -> Vec<usize> {
        (1..=self.unit()[1]).rev().collect()
    }

    /// A batch of zeros for measuring memory use. One full-length example is stretched to the longest clip's length.
    fn trial_batch(&self, key: Key, micro: usize, frames: usize, device: &Device) -> Result<Batch> {
        let frames = if micro == 1 && frames == self.unit()[1] { self.longest() } else { frames };
        let silence = Tensor::zeros((frames, self.bands), DType::F32, &Device::Cpu)?;
        let clip = FlowClip::new(frames, vec![0], 0.5, 0..frames);
        let flow = Flow { mel: silence.clone(), noise: silence, clip, item: 0 };
        self.collate(vec![flow; micro], &vec![key; micro], device)
    }
}

/// Splits each length-bucketed micro-batch into parts of at most `frames` frames. A part has at least one clip.
struct Splitter {
    buckets: Arc<BucketSampler>,
    lengths: Vec<usize>,
    frames: usize,
}

impl Sampler for Splitter {
    fn plan(&self, step: u64) -> Plan {
        let plan = self.buckets.plan(step);
        Plan::with_costs(plan.share(0, 1).into_iter().flat_map(|keys| {
            let longest =
                keys.iter().filter_map(|key| Some(self.lengths[key.item()?])).max().unwrap_or(1);
            keys.chunks((self.frames / longest).max(1))
                .map(move |part| (part.to_vec(), (part.len() * longest) as u64))
        }))
    }
}
