//! Speaking lists and scripts, editing speech, and LoRA for F5-TTS.

use std::fs;

use consort_train::candle_core::{Device, safetensors};

use crate::{project::Project, speech};

const VOICE: &str = "--vocoder none --reference clips/3.wav --reference-text abc";

fn trained() -> Project {
    let project = speech::project();
    project.succeed("train speech.toml --data clips --out run");
    project
}

fn spoken(project: &Project, line: &str) -> Vec<u8> {
    project.succeed(&format!("{line} --out one.wav --overwrite"));
    fs::read(project.path("one.wav")).unwrap()
}

fn frames(project: &Project, file: &str) -> u64 {
    let record: serde_json::Value =
        serde_json::from_str(&project.succeed(&format!("inspect {file} --json")).stdout).unwrap();
    record["frames"].as_u64().unwrap()
}

#[test]
fn a_list_gives_the_audio_of_single_calls_and_only_unfinished_lines_are_spoken() {
    let project = trained();
    fs::write(project.path("list.txt"), "cab\nжук\nabc.cab.bca\n").unwrap();
    let line = format!("speak run {VOICE} --list list.txt --out all");
    let outcome = project.run(&format!("{line} --devices {}", if cfg!(unix) { 2 } else { 1 }));
    assert_eq!((outcome.status, outcome.stdout.lines().count()), (Some(2), 2));
    assert!(outcome.stderr.contains("1 of 3 texts") && outcome.stderr.contains("0002.wav"));
    for (name, text) in [("0001.wav", "cab"), ("0003.wav", "abc.cab.bca")] {
        assert!(
            project.files("all")[name]
                == spoken(&project, &format!("speak run {VOICE} --text {text}"))
        );
    }
    fs::write(project.path("list.txt"), "cab\nbac\nabc.cab.bca\n").unwrap();
    let count = |flags: &str| {
        project.succeed(&format!("{line} {flags}")).stderr.matches("speaking: ").count()
    };
    assert_eq!([count(""), count(""), count("--seed 1"), count("--format flac")], [1, 0, 3, 3]);
}

#[test]
fn a_script_joins_its_voices() {
    let project = trained();
    fs::write(project.path("clips/9.txt"), "cab.b").unwrap();
    let line = format!("speak run {VOICE} --voice other=clips/9.wav");
    let script = spoken(&project, &format!("{line} --text cab[other]bac"));
    let both = frames(&project, "one.wav");
    spoken(&project, &format!("speak run {VOICE} --text cab"));
    let first = frames(&project, "one.wav");
    let second = spoken(&project, "speak run --vocoder none --reference clips/9.wav --text bac");
    assert!(both == first + frames(&project, "one.wav") && script.ends_with(&second[200..]));
    project.is_refused(&format!("{line} --text [third]a --out b.wav"), &["--voice third=FILE"]);
}

#[test]
fn an_edit_has_the_new_length_and_depends_on_the_text() {
    let project = trained();
    let line = "edit run clips/16.wav --vocoder none --replace 0.16-0.32=0.48";
    assert!(
        spoken(&project, &format!("{line} --text abc"))
            != spoken(&project, &format!("{line} --text cba"))
    );
    assert_eq!(frames(&project, "one.wav"), (5220 / 128 + 20) * 128);
    project.is_refused(&format!("{line} --replace 0.3-0.4 --text a --out b.wav"), &["overlaps"]);
}

#[cfg(unix)]
#[test]
fn lora_trains_only_adapters_and_new_tokens_resumes_and_exports() {
    let project = trained();
    let lora = "train speech.toml --init run --set lora.enable=true --set lora.rank=2 --set schedule.name=constant";
    let line = format!("{lora} --data clips");
    assert_eq!(
        project.trained((&line, "tuned"), &[(1, 2), (1, 4)]),
        project.trained((&line, "whole"), &[(1, 4)])
    );
    let load = |path: &str| safetensors::load(project.path(path), &Device::Cpu).unwrap();
    let (base, tuned) = (
        load("run/checkpoints/step-8/average.safetensors"),
        load("tuned/checkpoints/step-4/model.safetensors"),
    );
    assert!(
        base.iter().all(|(name, weight)| weight.flatten_all().unwrap().to_vec1::<f32>().unwrap()
            == tuned[name].flatten_all().unwrap().to_vec1::<f32>().unwrap())
    );

    project.succeed("export tuned --adapters --out adapters.safetensors");
    let speak = |weights: &str| spoken(&project, &format!("speak {weights} {VOICE} --text cab"));
    assert!(
        speak("tuned") != speak("run")
            && speak("tuned") == speak("run --set lora.adapters=adapters.safetensors")
    );

    fs::write(project.path("clips/new.csv"), "0.wav|жab\n1.wav|ж\n2.wav|aж\n").unwrap();
    let line = format!("{lora} --data clips/new.csv");
    assert_eq!(
        project.trained((&line, "grown"), &[(1, 2), (1, 4)]),
        project.trained((&line, "at-once"), &[(1, 4)])
    );
    assert!(
        fs::read_to_string(project.path("grown/config.toml"))
            .unwrap()
            .contains("text_embed.weight")
    );
    project.is_refused(
        "train speech.toml --data clips --out bare --set lora.enable=true",
        &["--init"],
    );
}
