//! The commands that every recipe has.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use clap::{Args, Subcommand};
use consort_job::{
    Error, Export, GpuReport, ReplayOptions, Result, Trained,
    config::{Entry, Layer, Purpose},
};
use consort_train::{CheckpointStore, Summary, Terminal};

use crate::{
    Flags, Outcome, Overrides, Session, WeightsArguments,
    arguments::{Located, TrainingArguments},
};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Train a model. To resume, run the same command again, or give only --out
    Train {
        #[command(flatten)]
        job: Training,
        /// Profile the run: print the time spent in each op, and write a Perfetto trace to RUN/profile
        #[arg(long)]
        profile: bool,
    },
    /// Check the GPU, config and data, and find a training job's bottleneck, in under a minute and without training
    Doctor(Training),
    /// Print the full config that `train` would use, and where each value came from
    Config(Training),
    /// Score a trained model on validation data
    Validate {
        #[command(flatten)]
        model: WeightsArguments,
        /// Validation data (repeatable) [default: data.valid from the config]
        #[arg(long, value_name = "PATH")]
        valid: Vec<PathBuf>,
        /// Also write the model's output audio, and the scores as results.txt, into this folder
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        /// Score in f32, bf16 and int8, and show what each costs in score and gains in time
        #[arg(long, conflicts_with = "out")]
        precisions: bool,
    },
    /// Export a model's weights and config in the format that its upstream project loads
    Export {
        #[command(flatten)]
        model: WeightsArguments,
        /// Output path, such as a .safetensors file or a PyTorch file (.ckpt, .pt, .pth, .bin)
        #[arg(long, value_name = "PATH")]
        out: PathBuf,
        /// Export only the LoRA adapters, to be loaded later with --set lora.adapters=PATH
        #[arg(long, conflicts_with_all = ["configs", "model", "assignments"])]
        adapters: bool,
    },
    /// Debug one training step: write out its examples, and run the step again
    Replay {
        /// The run folder (the --out of `train`)
        run: PathBuf,
        /// The step to replay, counting from 1
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
        step: u64,
        /// Output folder, with a subfolder for each example [default: RUN/replay/step-N]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        /// Maximum number of steps to run from the preceding checkpoint to reach --step [default: checkpoint.every]
        #[arg(long, value_name = "N")]
        max_steps: Option<u64>,
        /// The weights that the run started from (the --init of `train`), if they have been moved
        #[arg(long, value_name = "WEIGHTS")]
        init: Option<PathBuf>,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Write an HTML report of a run, or a comparison of several runs, and print its path
    Report {
        /// Run folders, finished or still training
        #[arg(value_name = "RUN", required = true)]
        runs: Vec<PathBuf>,
        /// Output HTML file [default: RUN/report.html for one run, comparison.html for several]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        /// Replace the output file, even if it is not a report of the same runs
        #[arg(long)]
        overwrite: bool,
    },
    /// Print a tab-completion script for a shell
    Completions {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(crate) struct Training {
    #[command(flatten)]
    arguments: TrainingArguments,
    /// Run folder for checkpoints and logs; training resumes if it already has a checkpoint
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    /// Fine-tune from these weights: a run folder, a checkpoint folder, a weight file, its address, or the name of a
    /// released model. Their architecture is used unless a config or preset names one
    #[arg(long, value_name = "WEIGHTS")]
    init: Option<PathBuf>,
}

impl Training {
    pub(crate) fn layers(&self, session: &Session) -> Result<Vec<Layer>> {
        self.arguments.layers(session, self.out.as_deref(), self.init.as_deref())
    }
}

pub(crate) fn run(command: Command, session: &Session) -> Outcome {
    let job = |layers: &[Layer], purpose| session.recipes.job(layers, purpose);
    Ok(match command {
        Command::Train { job, profile } => return train(job, profile, session),
        Command::Doctor(training) => {
            let layers = training.layers(session)?;
            let job = job(&layers, Purpose::Training)?.into_config();
            if !training.arguments.is_empty() || training.out.is_some() || training.init.is_some() {
                return session.on_each_rank((job.dist(), job.runtime()), &layers, |world| {
                    let diagnosis =
                        job.doctor(training.out.as_deref(), training.init.as_deref(), world)?;
                    diagnosis.iter().try_for_each(|diagnosis| session.show(diagnosis))
                });
            }
            let gpu = GpuReport::new(job.runtime())?;
            tracing::info!("to check a training job too, give the arguments of `train`");
            let none = "GPU: none is used, so jobs run on the CPU; add --device cuda to see why";
            let text = gpu.as_ref().map_or(none.into(), ToString::to_string);
            session.show_as(text, BTreeMap::from([("gpu", &gpu)]))
        }
        Command::Config(training) => {
            let resolved = job(&training.layers(session)?, Purpose::Training)?;
            session.show_as(resolved.to_string().trim_end(), resolved.settings())
        }
        Command::Validate { model, valid, out, precisions } => {
            let flags = Flags::default().list("--valid", "data.valid", &valid);
            let located = model.locate_with_config(session, flags)?;
            if precisions {
                return Ok(crate::precisions::compare(&model, &located, session)?);
            }
            let Located { path, layers, .. } = located;
            let job = job(&layers, Purpose::Inference)?.into_config();
            session.show(
                &job.validate(model.read(&path, job.about().prefers_average)?, out.as_deref())?,
            )
        }
        Command::Export { model, out, adapters } => export(&model, &out, adapters, session),
        Command::Replay { run, step, out, max_steps, init, overrides } => {
            if !run.join("config.toml").is_file() {
                let problem = format!("{} has no config.toml; give a run folder", run.display());
                return Err(Error::Input(problem).into());
            }
            let layers =
                overrides.layers(session, None, &[run.join("config.toml")], Flags::default())?;
            let mut options = ReplayOptions::default();
            (options.out, options.max_steps, options.init) = (out, max_steps, init);
            let job = job(&layers, Purpose::Training)?.into_config();
            session.show(&job.replay(&run, step, &options, &mut Terminal::new())?)
        }
        Command::Report { runs, out, overwrite } => {
            session.show_file(&consort_job::report(&runs, out.as_deref(), overwrite)?)
        }
        Command::Completions { shell } => {
            let (mut script, program) = (Vec::new(), session.command.get_name());
            clap_complete::generate(shell, &mut session.command.clone(), program, &mut script);
            let script = String::from_utf8_lossy(&script);
            session.show_as(&script, &script)
        }
    }?)
}

fn train(mut training: Training, profile: bool, session: &Session) -> Outcome {
    let mut layers = training.layers(session)?;
    layers.extend(profile.then(|| Layer::flag("--profile", "runtime.profile", true)).transpose()?);
    let prologue = session.prologue.zip(training.arguments.preset.as_deref());
    let begun = prologue.map(|(run, preset)| run(preset, &mut layers, &mut training.out));
    let epilogue = begun.transpose()?.flatten();
    let job = session.recipes.job(&layers, Purpose::Training)?.into_config();
    let out = training.out.or_else(|| job.run_folder());
    let out = out.ok_or_else(|| {
        Error::Input("give --out RUN, the folder for checkpoints and logs".into())
    })?;
    // A rank that downloads for minutes would seem to hang.
    let is_new = !CheckpointStore::of_run(&out).steps().is_ok_and(|steps| !steps.is_empty());
    training.init.iter().filter(|_| is_new).try_for_each(|init| Trained::fetch(init))?;
    session.on_each_rank((job.dist(), job.runtime()), &layers, |world| {
        let summary = job.train(&out, training.init.as_deref(), world, &mut Terminal::new())?;
        if world.rank() == 0 {
            session.show_as(describe(&summary, &out), &summary)?;
        }
        epilogue.map_or(Ok(()), |finish| finish(world))
    })
}

fn export(model: &WeightsArguments, out: &Path, adapters: bool, session: &Session) -> Result<()> {
    let Located { path, mut layers, has_config } = model.locate(session, Flags::default())?;
    // For `a.ckpt --out a.pt`, ignore the `a.yaml` next to the input, so that the export does not try to rewrite it.
    if model.configs.is_empty() && out.with_extension("") == path.with_extension("") {
        layers.retain(|layer| layer.path.is_none());
    }
    let is_set = |entry: &Entry| entry.origin == "--set" && !Layer::is_of_machine(&entry.key);
    let is_given =
        layers.iter().any(|layer| layer.path.is_some() || layer.entries.iter().any(is_set));
    let is_described = is_given
        || session.recipes.named_in(&layers).is_some()
        || (has_config && path.is_dir() && session.recipes.about().len() == 1);
    let job = is_described.then(|| session.recipes.job(&layers, Purpose::Export));
    let job = job.transpose()?.map(|job| job.into_config());
    let about = job.as_ref().map(|job| job.about()).unwrap_or_default();
    let export = Export::new(model.read(&path, about.prefers_average)?, &layers, adapters, out);
    match job {
        _ if adapters && !about.has_adapters => {
            Err(Error::Input(format!("{} is not from a LoRA run", path.display())))
        }
        Some(job) => job.export(&export),
        None => {
            tracing::info!(
                "no config for one of this program's models was found, so only the weights are written"
            );
            export.weights.write(&export.file()?)
        }
    }?;
    export.into_files().iter().try_for_each(|file| session.show_file(file))
}

fn describe(summary: &Summary, run: &Path) -> String {
    let mut lines = vec![match (summary.new_steps, summary.steps, run.display()) {
        (_, steps, run) if summary.has_stopped_early => {
            format!("{run} has stopped early, at step {steps}; raise train.early_stop to continue")
        }
        (0, steps, run) => {
            format!("{run} is already finished, at step {steps}; raise train.steps to continue")
        }
        (_, steps, run) => format!("{run} is finished, at step {steps}"),
    }];
    if let (Some(best), Some(path)) = (&summary.best, &summary.best_checkpoint) {
        lines.push(format!("best: {} ({} {:.3})", path.display(), best.metric, best.score));
    }
    lines.push(format!("last: {}", summary.last_checkpoint.display()));
    lines.join("\n")
}
