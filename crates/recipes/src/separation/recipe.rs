//! Separation as a [`Recipe`]: resolving a run's config against its data, and building its task.

use std::path::Path;

use consort_data::Layout;
use consort_dist::{Collective, Solo};
use consort_job::{
    About, Context, Error, Export, Mode, Recipe, Result, Scores, Trained,
    config::{Schema, absolute, make_absolute},
    doctor::Diagnosis,
};
use consort_train::{Observer, Summary};

use super::{
    Config, Model, Separation, SongScores, ValidateOptions, adversary::Adversary,
    dataset::Mixtures, scoring::Scorer, sources, task::Training, tuning,
};

/// [`consort_job::train`] for a separator.
pub fn train(
    config: &Config,
    out: &Path,
    init: Option<&Path>,
    world: &dyn Collective,
    observer: &mut dyn Observer,
) -> Result<Summary> {
    consort_job::train(&Separation::default(), config, out, init, world, observer)
}

/// [`consort_job::doctor::examine`] for a separator, in this process alone.
pub fn doctor(config: &Config, out: Option<&Path>, init: Option<&Path>) -> Result<Diagnosis> {
    let diagnosis = consort_job::doctor::examine(&Separation::default(), config, out, init, &Solo)?;
    Ok(diagnosis.expect("rank 0 makes the diagnosis"))
}

impl Recipe for Separation {
    type Task = Training;

    fn about(&self) -> About {
        About {
            model: "a separator",
            model_types: self.families.iter().map(|family| family.name).collect(),
            command: "separate",
            // BandIt v2's configs also have `cls`, which would make them PASE's.
            is_telling: |key| key.starts_with("kwargs."),
            data: "a folder of SONG/STEM.wav, paired folders, clean clips or a manifest",
            presets: self.families.iter().flat_map(|family| family.presets).copied().collect(),
            architecture: &["model.", "audio.", "inference.", "batch.normalize"],
            has_adapters: true,
            holds_out: true,
            ..About::default()
        }
    }

    fn open(&self, config: &mut Config, context: &Context) -> Result<Training> {
        // A resumed run must not train on its held-out songs because the key was left out.
        let share = &mut config.trainer.validation.share;
        *share = share.or(context.kept("validation.share")?);
        complete(config)?;
        if context.earlier.is_some() {
            config
                .check_held_out(context.kept("validation.share")?, context.kept("data.valid")?)?;
        }
        let batch = &mut config.batch;
        if let Some(kept) = context
            .kept("batch.global")?
            .filter(|kept| batch.is_per_device && *kept != batch.global)
        {
            tracing::info!("the run keeps batch.global = {kept}; set that key to change it");
            batch.global = kept;
        }
        if context.mode == Mode::Examining && config.data.layout == Layout::Passes {
            // `doctor` only times examples, so skip the search for loud chunks, which would decode all the data.
            config.data.min_mean_abs = 0.0;
        }
        let model = match context.earlier {
            Some(_) => tuning::with_lora(Model::new(config, &context.device)?)?,
            None => tuning::new_model(config, context.take_weights(), &context.device)?,
        };
        model.check_objectives()?;
        // The adapters are now merged into the run's weights, and must not be merged again.
        config.lora.adapters = None;
        let mixtures = Mixtures::open(config, context.world)?.into();
        Ok(Training {
            mixtures,
            scorer: Scorer::open(config, context.world)?,
            adversary: Adversary::of(&model)?,
            model,
        })
    }

    fn fixed_keys(&self, config: &Config) -> Vec<&'static str> {
        let keys = [
            "model.",
            "stems.names",
            "stems.target",
            "audio.sample_rate",
            "audio.channels",
            "adversarial.enable",
        ];
        [&keys[..], crate::adapters::fixed_keys(&config.lora)].concat()
    }

    fn validate(&self, config: &Config, weights: Trained, out: Option<&Path>) -> Result<Scores> {
        if let Some(trained) = weights.config() {
            config
                .check_held_out(trained.value("validation.share"), trained.value("data.valid"))?;
        }
        let model = Model::load(config, &weights, &config.runtime.device(&Solo)?)?;
        let options = ValidateOptions { step: weights.step(), out: out.map(Path::to_owned) };
        drop(weights);
        let scores =
            super::validate(&model, &options, |song: &SongScores| tracing::info!("{song}"))?;
        Ok(Scores { record: serde_json::json!(scores), table: scores.to_string() })
    }

    fn export(&self, config: &Config, export: &Export) -> Result<()> {
        match export.wants_adapters {
            true => super::export::adapters(config, export),
            false => super::export::whole(self, config, export),
        }
    }
}

/// Fills in the settings that a run records permanently: the layout, the stem names, and absolute paths.
pub(super) fn complete(config: &mut Config) -> Result<()> {
    sources::complete(config)?;
    let Config { data, stems, reverb, degrade, cache, augmentations, .. } = config;
    if data.target_only
        && (!matches!(data.layout, Layout::WithMixture | Layout::Paired) || stems.target.is_none())
    {
        let key = "data.target_only (MSST's training.single_target_from_mixture)";
        return Err(Error::Config(format!("{key} needs --dataset-type 6 and stems.target")));
    }
    let recordings = reverb.ir_paths.iter_mut().chain(&mut degrade.noise).chain(&mut degrade.rooms);
    make_absolute(recordings.chain(&mut cache.folder));
    for (key, value) in augmentations.effects.values_mut().flatten() {
        if let Some(path) = value.as_str().filter(|_| key.ends_with("_path")) {
            *value = absolute(path.as_ref()).to_string_lossy().into();
        }
    }
    Separation::default().check_config(config)
}
