//! A program's list of recipes, and the type-erased `Job` that pairs one recipe with its config.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use consort_dist::{Collective, Solo};
use consort_train::{Observer, Runtime, Summary};

use crate::{
    About, Error, Export, Recipe, Replay, ReplayOptions, Result, Scores, Trained,
    config::{Entry, JobConfig, Kind, Layer, Purpose, Resolved},
    doctor::{self, Diagnosis},
};

/// The recipes of a program. A config that identifies none of them goes to the first.
#[derive(Clone, Default)]
pub struct Recipes(Vec<Arc<dyn AnyRecipe>>);

impl Recipes {
    /// Adds a recipe.
    pub fn with(mut self, recipe: impl Recipe) -> Self {
        self.0.push(Arc::new(recipe));
        self
    }

    /// The metadata of each recipe.
    pub fn about(&self) -> Vec<About> {
        self.0.iter().map(|recipe| recipe.about()).collect()
    }

    /// Looks up a preset by name, across all recipes.
    pub fn preset(&self, name: &str) -> Result<Layer> {
        let presets = Vec::from_iter(self.about().into_iter().flat_map(|about| about.presets));
        let Some((_, text)) = presets.iter().find(|(known, _)| *known == name) else {
            let known = Vec::from_iter(presets.iter().map(|preset| preset.0)).join(", ");
            return Err(Error::Config(format!(
                "there is no preset `{name}`; the presets are: {known}"
            )));
        };
        Layer::toml(Kind::Preset, &format!("preset {name}"), text)
    }

    /// The recipe that `layers` are for, judged by the last `model.type` or recipe-specific key. Nothing is validated.
    pub fn named_in(&self, layers: &[Layer]) -> Option<About> {
        self.find(layers).map(|recipe| recipe.about())
    }

    fn find(&self, layers: &[Layer]) -> Option<&Arc<dyn AnyRecipe>> {
        let mut entries = layers.iter().flat_map(|layer| &layer.entries).rev();
        let names = |about: &About, Entry { key, value, .. }: &Entry| {
            (about.is_telling)(key)
                || (key == "model.type" && about.model_types.iter().any(|name| value == name))
        };
        let known = self.about();
        self.0.get(entries.find_map(|entry| known.iter().position(|about| names(about, entry)))?)
    }

    /// Merges `layers`, lowest priority first, into a job for the recipe that they identify.
    pub fn job(&self, layers: &[Layer], purpose: Purpose) -> Result<Resolved<Box<dyn Job>>> {
        let recipe = self.find(layers).or(self.0.first());
        let none = || Error::Config("this program has no recipe".into());
        recipe.ok_or_else(none)?.clone().job(layers, purpose)
    }

    /// Extracts the architecture keys from a trained model's config.
    pub fn architecture(&self, config: Layer, origin: &Path) -> Result<Layer> {
        let job = self.job(&[config], Purpose::Inference)?;
        let is_taken =
            |key: &str| job.config.about().architecture.iter().any(|start| key.starts_with(start));
        let settings = job
            .settings()
            .iter()
            .filter(|(key, setting)| is_taken(key) && !setting.value.is_null());
        let table = serde_json::Value::from_iter(
            settings.map(|(key, setting)| (key.clone(), setting.value.clone())),
        );
        Ok(Layer::of_table(Kind::Preset, &origin.display().to_string(), &table))
    }
}

trait AnyRecipe: Send + Sync {
    fn about(&self) -> About;
    fn job(self: Arc<Self>, layers: &[Layer], purpose: Purpose) -> Result<Resolved<Box<dyn Job>>>;
}

impl<R: Recipe> AnyRecipe for R {
    fn about(&self) -> About {
        Recipe::about(self)
    }

    fn job(self: Arc<Self>, layers: &[Layer], purpose: Purpose) -> Result<Resolved<Box<dyn Job>>> {
        Ok(self.resolve(layers, purpose)?.map(|config| Box::new((self, config)) as _))
    }
}

/// A recipe with its config.
pub trait Job: Send + Sync {
    /// The recipe's metadata.
    fn about(&self) -> About;
    /// The `dist` section, for [`consort_dist::launch`].
    fn dist(&self) -> &consort_dist::Settings;
    /// The `runtime` section: the device and threads.
    fn runtime(&self) -> &Runtime;
    /// See [`Recipe::run_folder`].
    fn run_folder(&self) -> Option<PathBuf>;
    /// See [`train`](crate::train). Call it within [`Runtime::run`].
    fn train(
        &self,
        out: &Path,
        init: Option<&Path>,
        world: &dyn Collective,
        observer: &mut dyn Observer,
    ) -> Result<Summary>;
    /// See [`doctor::examine`].
    fn doctor(
        &self,
        out: Option<&Path>,
        init: Option<&Path>,
        world: &dyn Collective,
    ) -> Result<Option<Diagnosis>>;
    /// Writes the examples of a run's `step`, and runs that step again. The run is not changed.
    fn replay(
        &self,
        run: &Path,
        step: u64,
        options: &ReplayOptions,
        observer: &mut (dyn Observer + Send),
    ) -> Result<Replay>;
    /// See [`Recipe::validate`].
    fn validate(&self, weights: Trained, out: Option<&Path>) -> Result<Scores>;
    /// See [`Recipe::export`].
    fn export(&self, export: &Export) -> Result<()>;
}

impl<R: Recipe> Job for (Arc<R>, R::Config) {
    fn about(&self) -> About {
        Recipe::about(&*self.0)
    }

    fn dist(&self) -> &consort_dist::Settings {
        self.1.dist()
    }

    fn runtime(&self) -> &Runtime {
        self.1.runtime()
    }

    fn run_folder(&self) -> Option<PathBuf> {
        self.0.run_folder(&self.1)
    }

    fn train(
        &self,
        out: &Path,
        init: Option<&Path>,
        world: &dyn Collective,
        observer: &mut dyn Observer,
    ) -> Result<Summary> {
        crate::train(&*self.0, &self.1, out, init, world, observer)
    }

    fn doctor(
        &self,
        out: Option<&Path>,
        init: Option<&Path>,
        world: &dyn Collective,
    ) -> Result<Option<Diagnosis>> {
        doctor::examine(&*self.0, &self.1, out, init, world)
    }

    fn replay(
        &self,
        run: &Path,
        step: u64,
        options: &ReplayOptions,
        observer: &mut (dyn Observer + Send),
    ) -> Result<Replay> {
        self.runtime()
            .run(&Solo, || crate::replay::replay(&*self.0, &self.1, (run, step), options, observer))
    }

    fn validate(&self, weights: Trained, out: Option<&Path>) -> Result<Scores> {
        self.runtime().run(&Solo, || self.0.validate(&self.1, weights, out))
    }

    fn export(&self, export: &Export) -> Result<()> {
        self.0.export(&self.1, export)
    }
}
