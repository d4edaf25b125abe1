//! Whisper in `transcribe`, `speak`, `validate` and `doctor`, with a tiny model that hears "ab cab." in everything.

use std::fs;

use serde_json::Value;

use crate::{project::Project, speech, voice};

const HEARD: &str = "ab cab.";

fn with_whisper(project: Project) -> Project {
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../recipes/tests/recipes/fixtures/whisper");
    fs::create_dir(project.path("whisper")).unwrap();
    for file in fs::read_dir(fixture).unwrap().flatten() {
        fs::copy(file.path(), project.path("whisper").join(file.file_name())).unwrap();
    }
    project
}

/// Writes `count` sentences of 2.5 s, each followed by a pause of 0.5 s.
fn write_talk(project: &Project, name: &str, count: usize) {
    project.write_mono(name, count * 24_000, |at| {
        if at % 24_000 < 20_000 { 0.3 * (at as f32 * 0.2).sin() } else { 0.0 }
    });
}

fn json(project: &Project, line: &str) -> Value {
    serde_json::from_str(&project.succeed(&format!("{line} --json")).stdout).unwrap()
}

#[test]
fn transcribe_writes_a_dataset_that_trains_and_keeps_what_is_finished_or_corrected() {
    let project = with_whisper(speech::project());
    fs::create_dir_all(project.path("talks/day 2")).unwrap();
    write_talk(&project, "talks/a.wav", 3);
    let line = "transcribe talks --out set --whisper whisper";
    assert_eq!(json(&project, line)["clips"], 3);
    write_talk(&project, "talks/day 2/a.wav", 2);
    let outcome = project.succeed(&format!("{line} --devices {}", if cfg!(unix) { 2 } else { 1 }));
    assert!(outcome.stderr.contains("1 of 2 recordings are finished"), "{}", outcome.stderr);
    let names = ["a-0001", "a-0002", "a-0003", "day 2-a-0001", "day 2-a-0002"];
    let list = String::from_iter(names.map(|name| format!("wavs/{name}.wav|{HEARD}\n")));
    assert_eq!(fs::read_to_string(project.path("set/metadata.csv")).unwrap(), list);
    assert_eq!(json(&project, "inspect set/wavs/a-0002.wav")["frames"], 21_920);
    project.succeed(
        "train speech.toml --data set --out run --set batch.frames=400 --set train.steps=3",
    );

    fs::write(project.path("set/metadata.csv"), list.replace("cab", "cub")).unwrap();
    project.is_refused(line, &["metadata.csv", "--overwrite"]);
    project.is_refused(
        "transcribe talks --out other --whisper whisper --language xx",
        &["knows: de, en"],
    );
    project.is_refused(
        "transcribe talks --out other --whisper clips",
        &["config.json", "--whisper takes"],
    );
}

#[test]
fn a_reference_is_transcribed_or_cut_together_with_its_text() {
    let project = with_whisper(speech::project());
    project.succeed("train speech.toml --data clips --out run --set train.steps=3");
    write_talk(&project, "long.wav", 6);
    let speak = |flags: &str| {
        let line = format!(
            "speak run --text cab --vocoder none --whisper whisper --out a.wav --overwrite {flags}"
        );
        (project.succeed(&line).stderr, fs::read(project.path("a.wav")).unwrap())
    };
    let heard = speak("--reference clips/9.wav").1;
    fs::write(project.path("clips/9.txt"), HEARD).unwrap();
    let (stderr, given) = speak("--reference clips/9.wav");
    assert!(given == heard && !stderr.contains("which say"), "{stderr}");

    fs::write(project.path("long.txt"), "Ab, cab! Bac abc.").unwrap();
    let stderr = speak("--reference long.wav").0;
    assert!(stderr.contains("11.6 s of long.wav, which say: Ab, cab!\n"), "{stderr}");
}

#[test]
fn error_rates_choose_the_best_checkpoint_on_the_weights_that_speak_uses() {
    let project = with_whisper(speech::project());
    fs::write(project.path("clips/valid.csv"), "0.wav|Ab, cab!\n1.wav|ab ab ab ab ab c\n").unwrap();
    let line =
        "train speech.toml --data clips --valid clips/valid.csv --out run --set train.steps=3";
    project.succeed(&format!("{line} --whisper whisper --set validation.metric=wer"));
    let log = project.log("run");
    let validation = log.iter().find(|line| line["event"] == "validation").unwrap();
    assert_eq!(
        (&validation["criterion"], &validation["metrics"]["ema/wer"]),
        (&"ema/wer".into(), &(5.0 / 8.0).into())
    );
    let scores = &json(&project, "validate run")["metrics"];
    assert_eq!(Vec::from_iter(scores.as_object().unwrap().keys()), ["cer", "loss", "wer"]);
    assert_eq!(scores["loss"], validation["metrics"]["ema/loss"]);

    let project = with_whisper(voice::project());
    project.succeed("train vocoder.toml --data clips --out run --set train.steps=1");
    assert_eq!(
        json(&project, "validate run --valid clips/c6.wav --whisper whisper")["metrics"]["wer"],
        0.0
    );
}

#[test]
fn the_doctor_names_every_clip_with_a_wrong_text() {
    let project = with_whisper(speech::project());
    let list = (0..9)
        .map(|clip| format!("{clip}.wav|{}\n", if clip < 2 { "A cab" } else { "Quite other" }));
    fs::write(project.path("clips/metadata.csv"), String::from_iter(list)).unwrap();
    let report = project.succeed("doctor speech.toml --data clips --whisper whisper").stdout;
    let named = Vec::from_iter((0..9).filter(|clip| report.contains(&format!("{clip}.wav has"))));
    assert_eq!(named, [2, 3, 4, 5, 6, 7, 8], "{report}");
}
