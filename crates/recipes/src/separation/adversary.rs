//! Adversarial training: the discriminators, their loss, and the terms that they add to the model's loss.

use std::collections::BTreeSet;

use candle_core::Tensor;
use consort_job::Result;
use consort_models::{Judgement, SpectrogramDiscriminators};
use consort_ops::{Parameters, Traced, Weights};
use consort_train::{Loss, Objective, OptimizerName, OptimizerSettings, Pass};

use super::{Config, Model, WeightedLoss};

/// The name of the discriminators' objective, and the first part of their parameters' names.
pub(super) const DISCRIMINATORS: &str = SpectrogramDiscriminators::SCOPE;

pub(super) struct Adversary {
    discriminators: SpectrogramDiscriminators,
    /// The parameters of the model and of the discriminators.
    pub(super) parameters: Parameters,
}

/// Removes the discriminators from a checkpoint's weights, which leaves the model's.
pub(super) fn drop_discriminators(weights: &mut Weights) {
    weights.retain(|name, _| name.split('.').next() != Some(DISCRIMINATORS));
}

impl Adversary {
    /// `None` unless the model's config has `adversarial.enable`.
    pub(super) fn of(model: &Model) -> Result<Option<Self>> {
        let Config { adversarial, audio, trainer, .. } = model.config();
        if !adversarial.enable {
            return Ok(None);
        }
        let discriminators =
            SpectrogramDiscriminators::new(audio.channels, trainer.train.seed, model.device())?;
        let mut parameters = model.network().parameters().clone();
        for parameter in discriminators.parameters().iter() {
            let add = if parameter.is_trainable {
                Parameters::add_trainable
            } else {
                Parameters::add_buffer
            };
            add(&mut parameters, &parameter.name, &parameter.var)?;
        }
        Ok(Some(Self { discriminators, parameters }))
    }

    pub(super) fn trainable_elements(&self) -> usize {
        self.discriminators.parameters().trainable_elements()
    }

    pub(super) fn objectives(model: &Model) -> Vec<Objective<'static>> {
        let (Config { adversarial, trainer, .. }, mut adamw) =
            (model.config(), OptimizerSettings::default());
        (adamw.name, adamw.lr, adamw.grad_clip) =
            (OptimizerName::AdamW, adversarial.discriminator_lr, 5.0);
        (adamw.betas, adamw.weight_decay) = (Some([0.5, 0.99]), Some(0.01));
        let scope_of = |name: &str| {
            name.split_once('.').map_or(name.to_owned(), |(scope, _)| format!("{scope}.*"))
        };
        let scopes = BTreeSet::from_iter(
            model.network().parameters().trainable().map(|parameter| scope_of(&parameter.name)),
        );
        vec![
            Objective::new(DISCRIMINATORS, &[&format!("{DISCRIMINATORS}.*")])
                .settings(&adamw, &trainer.schedule),
            Objective::new("model", &Vec::from_iter(scopes.iter().map(String::as_str))),
        ]
    }

    /// Judges each stem of `[batch, stems, channels, samples]` on its own.
    fn judge(&self, pass: &Pass, estimates: &Traced, targets: &Tensor) -> Result<Vec<Judgement>> {
        let real = estimates.tape().trace(&targets.flatten_to(1)?)?;
        Ok(pass
            .precision
            .scope(|| self.discriminators.judge(&real, &estimates.reshape(real.dims())?))?)
    }

    pub(super) fn discriminators_loss(
        &self,
        pass: &Pass,
        estimates: &Tensor,
        targets: &Tensor,
    ) -> Result<Loss> {
        let judgements = self.judge(pass, &pass.trace(estimates)?, targets)?;
        Ok(Loss::mean_of(mean(&judgements, Judgement::discriminator_loss, 1.0)?, targets.dim(0)?))
    }

    /// Adds the adversarial and the feature-matching loss to `loss`.
    pub(super) fn model_loss(
        &self,
        pass: &Pass,
        config: &Config,
        loss: WeightedLoss,
        estimates: &Traced,
        targets: &Tensor,
    ) -> Result<Loss> {
        let judgements = self.judge(pass, estimates, targets)?;
        let adversarial =
            mean(&judgements, Judgement::adversarial_loss, config.adversarial.weight)?;
        let features = mean(
            &judgements,
            Judgement::relative_feature_distance,
            config.adversarial.features_weight,
        )?;
        let total = Loss::mean_of(loss.total.add(&adversarial)?.add(&features)?, targets.dim(0)?);
        let total = loss
            .terms
            .iter()
            .fold(total, |total, (name, term)| total.with_term(&name.to_string(), term));
        Ok(total
            .with_term("adversarial", &adversarial.detach())
            .with_term("features", &features.detach()))
    }
}

/// `weight` times the mean of `loss` over the discriminators.
fn mean(
    judgements: &[Judgement],
    loss: fn(&Judgement) -> candle_core::Result<Traced>,
    weight: f64,
) -> Result<Traced> {
    Ok(Judgement::total(judgements, loss)?.times(weight / judgements.len() as f64)?)
}
