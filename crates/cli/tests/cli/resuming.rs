//! Resuming a run of each recipe after its checkpoints, weights, data or settings have changed.

use std::fs;

use crate::{pretraining, project::Project, speech, voice};

struct Recipe {
    project: Project,
    /// The `train` command, without `--valid` and `--out`.
    line: &'static str,
    /// The folder for `--valid`. It holds `recording` or a copy of it, so that validation overlaps with training.
    valid: &'static str,
    /// One of the training files, and its length in samples.
    recording: (&'static str, usize),
}

/// Checks the recipes in parallel, since each check starts many runs.
fn for_each_recipe(check: impl Fn(&Recipe) + Sync) {
    let recipes = [
        (Project::new(), "train tiny.yaml --data train", "train", ("train/one/low.wav", 3001)),
        (
            speech::project(),
            "train speech.toml --data clips --set synthesis.samples=0",
            "clips",
            ("clips/0.wav", 2500),
        ),
        (voice::project(), "train vocoder.toml --data clips", "clips", ("clips/c6.wav", 4400)),
        (
            pretraining::project(),
            "train frontend.cfg workers.cfg run.toml --data clips",
            "copies",
            ("clips/5.wav", 7740),
        ),
    ];
    let check = &check;
    std::thread::scope(|scope| {
        for (project, line, valid, recording) in recipes {
            scope.spawn(move || check(&Recipe { project, line, valid, recording }));
        }
    });
}

impl Recipe {
    fn line(&self, steps: u64, more: &str) -> String {
        format!("{} --set checkpoint.every=1 --set train.steps={steps} {more}", self.line)
    }

    /// Trains up to `steps`, and returns standard error.
    #[track_caller]
    fn train(&self, steps: u64, more: &str) -> String {
        self.project.succeed(&self.line(steps, &format!("--out run {more}"))).stderr
    }

    fn has_checkpoint(&self, step: u64) -> bool {
        self.project.path(&format!("run/checkpoints/step-{step}")).is_dir()
    }
}

#[test]
fn checkpoints_and_the_log_are_never_lost() {
    for_each_recipe(|recipe| {
        let project = &recipe.project;
        recipe.train(4, "--set checkpoint.keep=9");
        recipe.train(5, "");
        assert!((1..=5).all(|step| recipe.has_checkpoint(step)));

        for file in ["config.toml", "progress.json", "manifest.json", "optimizer.safetensors"] {
            fs::write(project.path("run/checkpoints/step-5").join(file), "damaged").unwrap();
            let shown = recipe.train(5, "");
            assert!(shown.contains("resuming after step 4"), "{file}: {shown}");
        }

        let log = project.log("run");
        fs::rename(project.path("run/checkpoints"), project.path("elsewhere")).unwrap();
        project.is_refused(&recipe.line(6, "--out run"), &["no checkpoint was found"]);
        assert_eq!(project.log("run"), log);
    });
}

#[test]
fn other_starting_weights_are_refused() {
    for_each_recipe(|recipe| {
        let project = &recipe.project;
        project.succeed(&recipe.line(2, "--out base"));
        let [first, second] = [1, 2].map(|step| format!("--init base/checkpoints/step-{step}"));
        recipe.train(1, &first);
        project
            .is_refused(&recipe.line(2, &format!("--out run {second}")), &["began with", "step-1"]);
        project.is_refused(&recipe.line(3, "--out base --init run"), &["random weights"]);
        recipe.train(2, "");
        recipe.train(3, &first);
    });
}

#[test]
fn edited_audio_is_noticed_and_a_copy_is_not() {
    for_each_recipe(|recipe| {
        let (project, (name, frames)) = (&recipe.project, recipe.recording);
        let valid = format!("--valid {}", recipe.valid);
        let write = |tone| {
            fs::create_dir_all(project.path("copies")).unwrap();
            [name, "copies/a.wav"].map(|name| project.write_tone_of(name, frames, tone))
        };
        write(0.5);
        let shown = recipe.train(1, &valid);
        assert!(shown.contains("too, so their scores are too good"), "{shown}");

        fs::copy(project.path(name), project.path("copy")).unwrap();
        fs::rename(project.path("copy"), project.path(name)).unwrap();
        let shown = recipe.train(2, &valid);
        assert!(!shown.contains("has changed"), "{shown}");

        write(0.6);
        let shown = recipe.train(3, &valid);
        assert!(
            shown.contains("the audio of") && shown.contains("best checkpoint is chosen again"),
            "{shown}"
        );
    });
}

#[test]
fn a_new_learning_rate_is_used_whatever_the_plateaus_before() {
    let project = Project::new();
    let last_lr = |steps: u64, lr: f64| {
        let plateau =
            "--set schedule.patience=0 --set schedule.factor=0.5 --set validation.every=1";
        project.succeed(&format!(
            "train tiny.yaml --data train --valid valid --out run {plateau} --set train.steps={steps} --set optimizer.lr={lr}"
        ));
        project.log("run").iter().rev().find_map(|line| line["lr"].as_f64()).unwrap()
    };
    // This learning rate changes no weight, so no validation is better than the first.
    assert_eq!(last_lr(4, 1e-30), 0.25e-30);
    assert_eq!(last_lr(5, 1e-30), 0.125e-30);
    assert_eq!(last_lr(6, 1e-3), 1e-3);
}

#[test]
fn a_run_keeps_its_training_method_when_its_preset_has_another() {
    let project = Project::new();
    let line = "train --preset small --data train --set batch.global=1";
    let earlier = "--set optimizer.name=adam --set optimizer.lr=0.002 --set schedule.name=plateau \
                   --set schedule.warmup_steps=0 --set loss.names=[]";
    project.succeed(&format!("{line} {earlier} --out whole --set train.steps=2"));
    project.succeed(&format!("{line} {earlier} --out run --set train.steps=1"));
    project.succeed(&format!("{line} --out run --set train.steps=2"));
    let weights = |run: &str| {
        project.files(&format!("{run}/checkpoints/step-2")).remove("model.safetensors").unwrap()
    };
    assert!(weights("run") == weights("whole"));
}

#[test]
fn a_run_on_silence_stops() {
    let project = Project::new();
    for name in ["one/low", "one/high", "two/low", "two/high"] {
        project.write_floats(&format!("train/{name}.wav"), |_| 0.0);
    }
    let outcome = project.run("train tiny.yaml --data train --out run --set train.steps=1000");
    assert!(
        outcome.status != Some(0) && outcome.stderr.contains("silent training audio"),
        "{}",
        outcome.stderr
    );
    assert_eq!(project.log("run").len(), 25);
}
