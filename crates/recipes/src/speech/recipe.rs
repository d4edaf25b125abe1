//! Speech synthesis as a [`Recipe`].

use candle_core::{Device, Tensor};
use consort_data::{BucketSampler, FrameBudget};
use consort_job::{
    About, Context, Error, Export, Mode, Recipe, Result, Trained, config::make_absolute,
};
use consort_models::F5;

use super::{
    Config, Model, Speech, Vocabulary, Vocoder,
    clips::{self, Clip},
    examples::Clips,
    model::{VOCABULARY, renamed, vocabulary_for, vocabulary_of},
    task::Synthesis,
    upstream,
};
use crate::{adapters, recognition::errors::Listener};

impl Recipe for Speech {
    type Task = Synthesis;

    fn about(&self) -> About {
        About {
            model: "F5-TTS",
            model_types: vec!["f5"],
            is_telling: upstream::is_marker,
            command: "speak",
            data: "a metadata.csv of `path|text` lines, or its folder",
            presets: presets!("f5_tiny" "f5_v1_base" "f5_v1_small" "f5_base" "f5_small"),
            architecture: &["model.", "audio.", "text.tokenizer"],
            prefers_average: true,
            has_adapters: true,
            ..About::default()
        }
    }

    fn open(&self, config: &mut Config, context: &Context) -> Result<Synthesis> {
        // Rows that the run added to the token embedding go on training.
        let earlier: Vec<String> = context.kept("lora.also_train")?.unwrap_or_default();
        let is_lost =
            |name: &String| name == F5::TOKEN_TABLE && !config.lora.also_train.contains(name);
        config.lora.also_train.extend(Vec::from_iter(earlier.into_iter().filter(is_lost)));
        let sources = context.training_data(&config.data.train);
        let train = clips::open(config, "data.train", sources, config.batch.frames)?;
        let (valid, device) =
            (clips::open(config, "data.valid", &config.data.valid, u64::MAX)?, &context.device);
        let buckets =
            (!train.is_empty()).then(|| plan_batches(config, &train, context)).transpose()?;
        let model = match (context.earlier, context.take_weights()) {
            (Some(_), _) => Model::new(
                config,
                Vocabulary::new(context.kept("text.tokens")?.unwrap_or_default()),
                device,
            )?
            .with_lora()?,
            (None, Some(trained)) if train.is_empty() => Model::load(config, &trained, device)?,
            (None, Some(trained)) => tuned(config, &trained, &train, device)?,
            (None, None) if config.lora.enable || config.lora.adapters.is_some() => {
                return Err(Error::Config(
                    "LoRA adapts trained weights; add --init WEIGHTS".into(),
                ));
            }
            (None, None) => Model::new(config, new_vocabulary(config, &train)?, device)?,
        };
        let unknown =
            model.vocabulary().unknown(train.iter().chain(&valid).flat_map(|it| &it.tokens));
        if !unknown.0.is_empty() {
            tracing::warn!(
                "the vocabulary lacks these tokens, which count as spaces: {unknown}. Only a new run with text.extend adds those of data.train"
            );
        }
        let needs_whisper = !valid.is_empty() || context.mode == Mode::Examining;
        let listener =
            needs_whisper.then(|| Listener::open(&config.recognition, &config.trainer, device));
        let listener = listener.transpose()?.flatten();
        let vocoder = match valid.is_empty()
            || config.synthesis.samples == 0 && listener.is_none()
            || config.synthesis.vocoder.is_none()
        {
            true => Vocoder::griffin_lim(config, device)?,
            false => Vocoder::open(config, device)?,
        };
        (config.text.tokens, config.text.vocab) = (model.vocabulary().tokens().to_vec(), None);
        let folders = [&mut config.synthesis.vocoder, &mut config.recognition.model];
        make_absolute(folders.into_iter().flatten().filter(|path| path.is_dir()));
        // The run's own weights hold the merged adapters from now on.
        config.lora.adapters = None;
        let train = Clips::new(train, buckets, &model).into();
        Ok(Synthesis { train, valid: Clips::new(valid, None, &model), model, vocoder, listener })
    }

    fn fixed_keys(&self, config: &Config) -> Vec<&'static str> {
        [self.about().architecture, &["text.tokens"], adapters::fixed_keys(&config.lora)].concat()
    }

    fn export(&self, config: &Config, export: &Export) -> Result<()> {
        if !export.wants_adapters {
            return super::export::write(config, export);
        }
        let adapted = || {
            let model = Model::new(config, vocabulary_for(config, &export.weights)?, &Device::Cpu)?;
            Ok(model.with_lora()?.network().parameters().clone())
        };
        adapters::export(&config.lora, export, adapted, |_| ())
    }
}

/// Resolves `batch.passes` and `train.steps`, which the run then records, and builds the sampler.
fn plan_batches(config: &mut Config, clips: &[Clip], context: &Context) -> Result<BucketSampler> {
    let Config { batch, data, trainer, .. } = config;
    let (kept, ranks) = (context.kept("batch.passes")?, context.devices);
    let passes = *batch.passes.get_or_insert(kept.unwrap_or(batch.accumulation));
    if passes < ranks {
        let advice = format!(
            "add --set batch.passes={ranks}, and lower batch.frames if the batch is not to grow; or use fewer devices"
        );
        return Err(Error::Config(format!(
            "batch.passes = {passes} leaves some of {ranks} devices idle; {advice}"
        )));
    }
    let mut budget = FrameBudget::new(batch.frames, passes);
    budget.max_items = batch.max_clips;
    let lengths = Vec::from_iter(clips.iter().map(|clip| clip.frames as u64));
    let sampler = BucketSampler::new(trainer.train.seed, &lengths, &budget)?;
    if let Some(epochs) = data.epochs.take() {
        trainer.train.steps = epochs * sampler.steps_per_pass();
    }
    let (warmup, steps) = (trainer.schedule.warmup_steps, trainer.train.steps);
    if warmup >= steps {
        tracing::warn!(
            "schedule.warmup_steps = {warmup} is not less than the run's {steps} steps, so optimizer.lr is never reached"
        );
    }
    Ok(sampler)
}

/// The config's vocabulary, a prepared dataset's, or else one built from the clips' tokens.
fn new_vocabulary(config: &Config, clips: &[Clip]) -> Result<Vocabulary> {
    let prepared = config.data.train.iter().map(|it| it.join(VOCABULARY)).find(|it| it.is_file());
    let given = match vocabulary_of(config)? {
        None => prepared.map(|path| Vocabulary::read(&path)).transpose()?,
        given => given,
    };
    let extends = config.text.extend || given.is_none();
    Ok(extended(given.unwrap_or_else(|| Vocabulary::new(vec![" ".into()])), clips, extends))
}

fn extended(vocabulary: Vocabulary, clips: &[Clip], extends: bool) -> Vocabulary {
    let unknown = vocabulary.unknown(clips.iter().flat_map(|clip| &clip.tokens));
    if !extends || unknown.0.is_empty() {
        return vocabulary;
    }
    tracing::info!("vocabulary: {} tokens are added: {unknown}", unknown.0.len());
    vocabulary.with(unknown)
}

/// Loads trained weights for fine-tuning. The embeddings of new tokens keep their random initial values.
fn tuned(config: &mut Config, trained: &Trained, clips: &[Clip], device: &Device) -> Result<Model> {
    let first = clips.first().map(|clip| (&clip.file, &clip.tokens[..]));
    first.map(|clip| super::versions::check(config, trained, clip, device)).transpose()?;
    let mut trained = renamed(config, trained)?;
    let known = vocabulary_for(config, &trained)?;
    let (count, vocabulary) = (known.tokens().len(), extended(known, clips, config.text.extend));
    if config.lora.enable && vocabulary.tokens().len() > count {
        tracing::info!("LoRA: the token embedding is trained in full, since it has new tokens");
        config.lora.also_train.push(F5::TOKEN_TABLE.into());
    }
    let model = Model::new(config, vocabulary, device)?;
    let parameters = model.network().parameters();
    let drawn = parameters.weights()[F5::TOKEN_TABLE].to_device(&Device::Cpu)?;
    if let Some(table) = trained.weights_mut().get_mut(F5::TOKEN_TABLE)
        && let (&[known, features], (rows, width)) = (table.dims(), drawn.dims2()?)
        && features == width
    {
        let new_rows = drawn.narrow(0, known, rows - known)?;
        *table = Tensor::cat(&[table.to_dtype(drawn.dtype())?, new_rows], 0)?;
    }
    trained.load_into(parameters)?;
    tracing::info!("starting from the weights of {}", trained.path().display());
    model.with_lora()
}
