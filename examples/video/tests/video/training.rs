//! End-to-end tests of `consort-video`, on synthetic clips and a tiny T5.

use std::{fs, process::Command};

use consort_video::Video;
use serde_json::Value;

use crate::project::Project;

impl Project {
    /// Returns standard error. `PATH` is the project's `bin` folder, followed by the system's if `has_system`.
    fn run(&self, line: &str, has_system: bool, succeeds: bool) -> String {
        let system = if has_system { std::env::var("PATH").unwrap() } else { String::new() };
        let mut command = Command::new(env!("CARGO_BIN_EXE_consort-video"));
        command.env("PATH", format!("{}:{system}", self.path("bin").display()));
        let output = command.args(line.split_whitespace()).current_dir(&self.0).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        assert_eq!(output.status.success(), succeeds, "{line}: {stderr}");
        stderr
    }

    fn losses(&self, run: &str, starts: &[&str]) -> Vec<f64> {
        for start in starts {
            self.run(&format!("train config.yaml --out {run} {start}"), true, true);
        }
        let log = fs::read_to_string(self.path(run).join("metrics.jsonl")).unwrap();
        log.lines()
            .filter_map(|it| serde_json::from_str::<Value>(it).unwrap()["loss"].as_f64())
            .collect()
    }
}

#[cfg(unix)]
#[test]
fn ranks_a_resume_a_title_the_cache_and_recomputing_change_no_loss() {
    let project = Project::new();
    let expected = project.losses("one", &[""]);
    assert_eq!(expected.len(), 4);
    let titled = "My clips\npath caption\nlong one.mkv red, \"green\"\nshort.mkv green";
    fs::write(project.path("train.txt"), titled).unwrap();
    assert_eq!(
        project.losses("resumed", &["--set max_train_steps=2", "--set cache=true"]),
        expected
    );
    assert_eq!(project.losses("two", &["--devices 2 --set cache=true"]), expected);
    // Recomputing changes the rounding.
    let found = project.losses("kept", &["--set gradient_checkpointing=false"]);
    assert!(
        found.len() == 4 && found.iter().zip(&expected).all(|(a, b)| (a / b - 1.0).abs() < 1e-4),
        "{found:?}"
    );
    for name in ["1-a--b-.gif", "2-red.gif"] {
        assert_eq!(
            Video::open(&project.path("two/samples/step-4").join(name)).unwrap().frames(),
            3
        );
    }
}

#[test]
fn an_export_samples_as_its_run_does_and_only_the_chosen_modules_train() {
    let project = Project::new();
    project.losses("run", &[""]);
    project.run("export run --out unet", true, true);
    project.run("export run --out unet", true, true);
    let sample = |line: &str| {
        project.run(&format!("sample {line} --out out/it.mp4"), true, true);
        fs::read(project.path("out/it.mp4")).unwrap()
    };
    let expected = sample("run --prompt red");
    assert_eq!(sample("config.yaml --set resume_from_checkpoint=unet --prompt red"), expected);
    assert_ne!(sample("run --prompt red --seed 1"), expected);

    project.losses(
        "tuned",
        &["--set resume_from_checkpoint=unet --set trainable_modules=[conv_in,attn_temp]"],
    );
    project.run("export tuned --out after", true, true);
    for line in ["export run --out after", "sample run --prompt blue --out out/it.mp4"] {
        assert!(project.run(line, true, false).contains("made from another input"));
    }
    let line = "train config.yaml --out run --set resume_from_checkpoint=unet";
    assert!(project.run(line, true, false).contains("resume_from_checkpoint was absent"));
    let [before, after] = ["unet", "after"].map(|dir| {
        consort_models::read_weights(project.path(dir).join("diffusion_pytorch_model.bin")).unwrap()
    });
    for (name, tensor) in before {
        let [old, new] =
            [&tensor, &after[&name]].map(|it| it.flatten_all().unwrap().to_vec1::<f32>().unwrap());
        assert_eq!(old != new, name.starts_with("conv_in") || name.contains("attn_temp"), "{name}");
    }
}

#[test]
fn errors_name_their_cause() {
    let project = Project::new();
    let train = |more: &str, succeeds| {
        project.run(&format!("train config.yaml --out run {more}"), true, succeeds)
    };
    assert!(project.run("train config.yaml --out run", false, false).contains("install FFmpeg"));
    assert!(train("--set train_data.widht=8", false).contains("widht"));
    assert!(train("--set train_image.width=8", false).contains("train_image"));
    assert!(train("--set trainable_modules=[atn]", false).contains("`atn`"));
    assert!(
        train("--set train_data.n_sample_frames=7 --set max_bad_files=0", false)
            .contains("short.mkv: it has 6 frames")
    );
    fs::write(project.path("short.mkv"), "<html>").unwrap();
    let stderr = train("", true);
    assert!(
        stderr.contains("short.mkv: ffprobe says") && stderr.contains("another draw"),
        "{stderr}"
    );
}

#[cfg(unix)]
#[test]
fn a_run_that_waits_for_its_decoder_says_so() {
    use std::os::unix::fs::PermissionsExt;

    let (project, script) =
        (Project::new(), "#!/bin/sh\nsleep 0.3\nPATH=${PATH#*:} exec ffmpeg \"$@\"");
    fs::create_dir(project.path("bin")).unwrap();
    fs::write(project.path("bin/ffmpeg"), script).unwrap();
    fs::set_permissions(project.path("bin/ffmpeg"), fs::Permissions::from_mode(0o755)).unwrap();
    let stderr = project.run("train config.yaml --out run --set runtime.threads=1", true, true);
    assert!(stderr.contains("waits for data") && stderr.contains("decoding is"), "{stderr}");
}
