//! Runs every shared command on every recipe. With `RUN_AS_CONSORT` set, this binary is `consort` with video added.
#![allow(clippy::print_stdout)]

#[path = "video/project.rs"]
mod project;

use std::{
    env, fs,
    process::{Command, ExitCode},
};

use consort_recipes::separation::synthesize_songs;
use serde_json::Value;

const AS_PROGRAM: &str = "RUN_AS_CONSORT";
const SONGS: &str = "--data songs --valid others";

/// For each recipe: `[config, data flags, settings that make it small, validation metric, export path]`.
const RECIPES: [[&str; 5]; 5] = [
    [
        "--preset demo",
        SONGS,
        "stems.names=drums,bass model.num_channels=4 model.growth=4",
        "sdr",
        "model.ckpt",
    ],
    [
        "--preset f5_tiny",
        "--data clips.csv --valid clips.csv",
        "model.dim=16 model.depth=1 model.heads=2 model.dim_head=8 model.text_dim=8 synthesis.steps=1",
        "loss",
        "model.safetensors",
    ],
    [
        "--preset hifigan_small",
        SONGS,
        "model.upsample_initial_channel=32 model.discriminator_channels=32 audio.segment_size=1280 batch.global=2",
        "mel_error",
        "g_2.pt",
    ],
    [
        "--preset pase_small",
        SONGS,
        "data.chunk_size=7040 batch.global=4 distortions.reverb_p=0 distortions.noises_p=0",
        "loss",
        "encoder.ckpt",
    ],
    ["config.yaml", "--data . --valid train.txt", "cache=true", "loss", "unet"],
];

fn main() -> ExitCode {
    if env::var_os(AS_PROGRAM).is_some() {
        return consort_cli::App::consort(&[]).recipe(consort_video::MakeLongVideo).main();
    }
    for recipe in RECIPES {
        check(recipe);
        println!("every command works with {}", recipe[0]);
    }
    ExitCode::SUCCESS
}

fn check([config, data, settings, score, exported]: [&str; 5]) {
    let (project, stems) = (project::Project::new(), ["drums", "bass"].map(String::from));
    for (folder, songs) in [("songs", 0..2), ("others", 2..3)] {
        synthesize_songs(&project.path(folder), songs, &stems, 16_000, 1).unwrap();
    }
    let clips = "songs/song-000/bass.wav|a low line\nsongs/song-001/drums.wav|drums\n";
    fs::write(project.path("clips.csv"), clips).unwrap();
    let run = |line: &str| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.env(AS_PROGRAM, "1").env("XDG_CACHE_HOME", project.path("cache"));
        command.current_dir(&project.0);
        let output = command.args(line.split_whitespace()).arg("--json").output().unwrap();
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        let mut records = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
        records.next().unwrap().unwrap()
    };
    let settings = settings.replace(' ', " --set ");
    let job = format!("{config} {data} --set batch.micro=auto --set {settings}");
    let doctor = run(&format!("doctor {job}"));
    assert!(doctor["step"]["seconds"].as_f64() > Some(0.0), "{doctor}");
    assert!(doctor["loader"]["examples"].as_u64() > Some(0), "{doctor}");
    assert!(doctor["verdict"].as_str().unwrap().contains("% of loading"), "{doctor}");

    run(&format!("train {job} --out run --set train.steps=2"));
    let summary = run("train --out run --set train.steps=3");
    assert_eq!((&summary["steps"], &summary["new_steps"]), (&3.into(), &1.into()));
    let kept = run("config --out run");
    assert!(kept["batch.micro"]["value"].is_u64(), "{kept}");

    let is_close =
        |a: &Value, b: &Value| (a.as_f64().unwrap() / b.as_f64().unwrap() - 1.0).abs() < 1e-5;
    let scores = run("validate run --out scored");
    assert!(is_close(&scores["metrics"][score], &summary["best"]["score"]), "{scores} {summary}");
    assert!(project.path("scored/results.txt").is_file());
    for step in [2, 3] {
        let replay = run(&format!("replay run --step {step}"));
        assert!(is_close(&replay["replayed"]["loss"], &replay["logged"]["loss"]), "{replay}");
        assert!(project.path(&format!("run/replay/step-{step}/1/origin.txt")).is_file());
    }
    for line in [&format!("export run --out {exported}"), "report run"] {
        assert!(project.path(run(line)["path"].as_str().unwrap()).is_file(), "{line}");
    }
    let tuned = run(&format!("config {data} --init run"));
    let is_model_key = |key: &str| key.starts_with("model.") || key.starts_with("unet.");
    let model_keys = kept.as_object().unwrap().iter().filter(|(key, _)| is_model_key(key));
    model_keys
        .for_each(|(key, setting)| assert_eq!(tuned[key]["value"], setting["value"], "{key}"));
}
