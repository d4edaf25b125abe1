//! `Session`: what a running command uses to resolve its config, launch ranks and print results.

use std::{
    fmt::Display,
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
};

use consort_dist::{Collective, launch};
use consort_job::{
    Error, Recipe, Recipes, Result, Runtime,
    config::{Layer, Purpose},
};
use serde::Serialize;

/// The result of a command. `?` converts a [`consort_job::Error`] into its error type.
pub type Outcome = consort_dist::Result<()>;
/// Inserts extra config layers, given the indices of the first file layer and the first flag layer.
pub(crate) type Amend = Box<dyn Fn(&mut Vec<Layer>, usize, usize) + Send + Sync>;
/// A hook that runs before `train --preset`. It may add layers, set the run folder, and return a hook to run after.
pub(crate) type Prologue =
    fn(&str, &mut Vec<Layer>, &mut Option<PathBuf>) -> Result<Option<Epilogue>>;
pub(crate) type Epilogue = Box<dyn Fn(&dyn Collective) -> Result<()> + Send + Sync>;

/// One invocation of a command.
pub struct Session {
    /// The program's recipes.
    pub recipes: Recipes,
    pub(crate) json: bool,
    pub(crate) command: clap::Command,
    /// The command that is running.
    pub(crate) name: String,
    /// The config layers of the flags added by [`App::flag`](crate::App::flag).
    pub(crate) flags: Vec<Layer>,
    pub(crate) amend: Amend,
    pub(crate) prologue: Option<Prologue>,
}

impl Session {
    /// Resolves the config for a command specific to one recipe. Fails if the layers are for another recipe.
    pub fn config<R: Recipe>(
        &self,
        recipe: &R,
        layers: &[Layer],
        purpose: Purpose,
    ) -> Result<R::Config> {
        let (needed, program) = (recipe.about().model, self.command.get_name());
        if let Some(other) = self.recipes.named_in(layers).filter(|other| other.model != needed) {
            let advice = match other.command {
                "" => String::new(),
                command => format!("; use `{program} {command}`"),
            };
            return Err(Error::Config(format!(
                "`{}` needs {needed}, but the config is for {}{advice}",
                self.name, other.model
            )));
        }
        Ok(recipe.resolve(layers, purpose)?.into_config())
    }

    /// Runs `job` once per device, within `runtime.threads`. With several devices, no config may come from a pipe.
    pub fn on_each_rank(
        &self,
        (dist, runtime): (&consort_dist::Settings, &Runtime),
        layers: &[Layer],
        job: impl FnOnce(&dyn Collective) -> Result<()> + Send,
    ) -> Outcome {
        let is_piped = |path: &&PathBuf| !path.is_file() || path.as_os_str() == "/dev/stdin";
        if let Some(path) = layers
            .iter()
            .flat_map(|layer| &layer.path)
            .find(is_piped)
            .filter(|_| dist.starts_processes())
        {
            let problem = format!(
                "each device reads {}, so it must be a file and not a pipe",
                path.display()
            );
            return Err(Error::Config(problem).into());
        }
        launch(dist, |world| runtime.run(world, || job(world)).map_err(|error| error.failure()))
    }

    /// Prints a result, as text or with `--json` as JSON.
    pub fn show(&self, result: &(impl Display + Serialize)) -> Result<()> {
        self.show_as(result, result)
    }

    /// Prints the path of a file that has been written.
    pub fn show_file(&self, path: &Path) -> Result<()> {
        self.show_as(path.display(), std::collections::BTreeMap::from([("path", path)]))
    }

    pub(crate) fn show_as(&self, text: impl Display, record: impl Serialize) -> Result<()> {
        let refusal = |error| {
            Error::Input(format!("finished, but --json cannot print a path: {error}; rename it"))
        };
        let line = if self.json {
            serde_json::to_value(record).map_err(refusal)?.to_string()
        } else {
            text.to_string()
        };
        // A closed pipe, as with `| head`, is not a failure.
        match writeln!(std::io::stdout(), "{line}") {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                Err(Error::Failed(format!("cannot write to standard output: {error}")))
            }
            _ => Ok(()),
        }
    }
}
