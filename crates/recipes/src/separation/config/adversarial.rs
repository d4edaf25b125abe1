//! The `adversarial` section, which trains discriminators beside the model.

use consort_job::config::section;
use consort_models::SpectrogramDiscriminators;

use super::{
    Config,
    check::{BadSetting, bad_setting, within},
};

section! {
    /// The `adversarial` section. Its defaults are those of Apollo's paper.
    AdversarialConfig {
        /// Whether to train discriminators on the stems' spectrograms, and add their two losses to `loss.names`.
        enable: bool = false,
        /// Weight of the adversarial loss, from 0 to 1e9.
        weight: f64 = 1.0,
        /// Weight of the feature-matching loss, from 0 to 1e9.
        features_weight: f64 = 1.0,
        /// Learning rate of the discriminators' AdamW, from 0 to 1. It follows the model's schedule.
        discriminator_lr: f64 = 1e-4,
    }
}

pub(super) fn check(config: &Config) -> Result<(), BadSetting> {
    let AdversarialConfig { enable, weight, features_weight, discriminator_lr } =
        config.adversarial;
    within("adversarial.weight", weight, 0.0..=1e9)?;
    within("adversarial.features_weight", features_weight, 0.0..=1e9)?;
    within("adversarial.discriminator_lr", discriminator_lr, 0.0..=1.0)?;
    let ((key, samples), needed) =
        (config.shortest_chunk(), SpectrogramDiscriminators::MIN_SAMPLES);
    match enable && samples < needed {
        true => {
            bad_setting(key, format!("is {samples}, but adversarial.enable needs {needed} or more"))
        }
        false => Ok(()),
    }
}
