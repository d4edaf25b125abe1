//! Training a vocoder as a [`Recipe`].

use consort_job::{About, Context, Examples, Export, Mode, Recipe, Result, config::make_absolute};
use consort_models::Discriminators;

use super::{
    Config, Model, Vocoding,
    examples::Segments,
    model::{GENERATOR, with_discriminators},
    task::Gan,
    upstream,
};

impl Recipe for Vocoding {
    type Task = Gan;

    fn about(&self) -> About {
        About {
            model: "HiFi-GAN",
            model_types: vec!["hifigan"],
            is_telling: upstream::is_marker,
            command: "convert",
            data: "a feature store, or recordings",
            presets: presets!("hifigan_small" "hifigan" "hifigan_44k"),
            architecture: &["model.", "audio."],
            prefers_average: true,
            ..About::default()
        }
    }

    fn open(&self, config: &mut Config, context: &Context) -> Result<Gan> {
        let (data, device) = (config.data.clone(), &context.device);
        let valid = Segments::open(config, &data.valid)?;
        let train = Segments::open(config, context.training_data(&data.train))?;
        let epoch = train.items().div_ceil(config.batch.global).max(1) as u64;
        config.trainer = config.trainer_for(context.kept("schedule.step_size")?.unwrap_or(epoch));

        context.world.announce(0, "building the model");
        let trained = context.take_weights();
        let model = trained.as_ref().map_or_else(
            || Model::new(config, device),
            |trained| Model::load(config, trained, device),
        )?;
        let discriminators =
            Discriminators::new(config.network(), config.trainer.train.seed, device)?;
        let mut parameters = discriminators.parameters().clone();
        parameters.add_all(model.network().parameters())?;
        if let Some(trained) = trained
            .filter(|_| context.mode != Mode::Scoring)
            .map(with_discriminators)
            .transpose()?
        {
            let path = trained.path().display();
            tracing::info!("starting from the weights of {path}");
            match trained.weights().keys().all(|name| name.starts_with(GENERATOR)) {
                true => tracing::warn!(
                    "{path} has no do_ file beside it, so the discriminators start afresh"
                ),
                false => trained.load_into(&parameters)?,
            }
        }
        make_absolute(config.recognition.model.iter_mut().filter(|path| path.is_dir()));
        Ok(Gan {
            #[cfg(feature = "speech")]
            listener: match valid.items() {
                0 => None,
                _ => crate::recognition::errors::Listener::open(
                    &config.recognition,
                    &config.trainer,
                    device,
                )?,
            },
            model,
            discriminators,
            parameters,
            input_mel: config.audio.mel(device)?,
            loss_mel: config.audio.loss_mel(device)?,
            train: train.into(),
            valid,
            generated: None.into(),
        })
    }

    fn fixed_keys(&self, _: &Config) -> Vec<&'static str> {
        vec!["model.", "input.", "audio.sample_rate"]
    }

    fn export(&self, config: &Config, export: &Export) -> Result<()> {
        super::export::write(config, export)
    }
}
