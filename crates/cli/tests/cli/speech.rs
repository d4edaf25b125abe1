//! Training F5-TTS, speaking with it, and exporting it.

use std::fs;

use consort_train::candle_core::{self, Device, Tensor};

use crate::project::Project;

const TRAIN: &str = "train speech.toml --data clips --valid clips --out run";
const SPEAK: &str = "--reference clips/3.wav --reference-text abc --text cab.bca --steps 2";

const CONFIG: &str = r#"
audio = { sample_rate = 8000, n_mels = 8, n_fft = 256, win_length = 256, hop_length = 128 }
model = { type = "f5", dim = 16, depth = 1, heads = 2, dim_head = 4, text_dim = 4, conv_layers = 1 }
text.tokenizer = "char"
batch = { frames = 90, passes = 3 }
train.steps = 8
optimizer.lr = 0.01
schedule.warmup_steps = 2
synthesis = { steps = 2, samples = 1 }
"#;

/// A project with 17 clips of unequal lengths, so that 8 steps cover more than two epochs.
pub(crate) fn project() -> Project {
    let (project, mut list) = (Project::new(), String::new());
    fs::create_dir(project.path("clips")).unwrap();
    for clip in 0..17 {
        project.write_tone_of(
            &format!("clips/{clip}.wav"),
            2500 + 170 * clip,
            0.1 * clip as f32 + 0.2,
        );
        list += &format!("{clip}.wav|{}\n", &"abc. cab bca"[..3 + clip % 9]);
    }
    fs::write(project.path("clips/metadata.csv"), list).unwrap();
    fs::write(project.path("speech.toml"), CONFIG).unwrap();
    project
}

#[cfg(unix)]
#[test]
fn ranks_and_a_resume_change_no_bit_across_epochs_and_the_micro_batch_only_rounds() {
    let project = project();
    let line = "train speech.toml --data clips --valid clips --set schedule.name=constant --set validation.every=4";
    let expected = project.trained((line, "one"), &[(1, 8)]);
    assert_eq!(project.trained((line, "mixed"), &[(3, 4), (2, 8)]), expected);
    let line = format!("{line} --set batch.micro=1");
    let cut = project.trained((&line, "cut"), &[(1, 8)]);
    assert_eq!(project.trained((&line, "cut-on-three"), &[(3, 8)]), cut);
    let [found, expected] = [cut, expected]
        .map(|run| Vec::from_iter(run.log.iter().filter_map(|line| line["loss"].as_f64())));
    assert_eq!(found.len(), 8);
    assert!(found.iter().zip(&expected).all(|(a, b)| (a / b - 1.0).abs() < 1e-4), "{found:?}");
    let preset = "train --preset f5_tiny --data clips --out preset --devices 2";
    project.is_refused(preset, &["batch.passes = 1", "--set batch.passes=2"]);
    project.is_refused(&format!("{TRAIN} --devices 4"), &["batch.passes = 3", "4 devices"]);
}

#[test]
fn a_run_and_its_export_speak_alike_and_the_seed_decides() {
    let project = project();
    project.succeed(TRAIN);
    assert!(
        fs::read_to_string(project.path("run/report.html")).unwrap().contains("<figcaption>spoken")
    );
    project.succeed("export run --out out/voice.safetensors");
    let speak = |weights: &str| {
        project.succeed(&format!("speak {weights} {SPEAK} --vocoder none --out speech.wav"));
        fs::read(project.path("speech.wav")).unwrap()
    };
    let expected = speak("run");
    assert!(speak("out/voice.safetensors --config out/voice.yaml") == expected);
    assert!(speak("run --seed 1") != expected && speak("run --raw") != expected);
    assert!(speak("run --speed 2").len() <= expected.len());
    project.is_refused(&format!("speak run {SPEAK} --out a.wav"), &["--vocoder", "Griffin-Lim"]);
    let line = "speak run --vocoder none --out a.wav";
    project.is_refused(&format!("{line} --seconds 1 --text жук"), &["most letters", "ж"]);
    project.is_refused(&format!("{line} --seconds 80000 --text a"), &["lower --seconds"]);
    project.is_refused(&format!("speak run {SPEAK} --out a.wav --vocoder bigvgan"), &["BigVGAN"]);
}

#[test]
fn clips_and_tokens_that_cannot_be_used_are_named_and_a_vocabulary_can_grow() {
    let project = project();
    project.succeed(&format!("{TRAIN} --set train.steps=3"));
    project.write_tone_of("clips/short.wav", 800, 0.3);
    let list = "0.wav|жab\n1.wav|\nshort.wav|a\n2.wav|ж\n3.wav|c\n16.wav|abc\n";
    fs::write(project.path("clips/new.csv"), list).unwrap();
    let tune = |out: &str, more: &str| {
        let settings = "--set train.steps=3 --set data.max_secs=0.6";
        let line = format!(
            "train speech.toml --data clips/new.csv --init run --out {out} {settings} {more}"
        );
        let stderr = project.succeed(&line).stderr;
        (stderr, fs::read_to_string(project.path(&format!("{out}/config.toml"))).unwrap())
    };
    let (stderr, config) = tune("kept", "--set text.extend=false");
    for part in ["without text: 1.wav", "0.3: short.wav", "0.6: 16.wav", "\"ж\" (2)"] {
        assert!(stderr.contains(part), "no {part} in {stderr}");
    }
    assert!(!config.contains('ж') && tune("grown", "").1.contains('ж'));
}

#[test]
fn weights_from_before_v1_never_run_as_v1() {
    let project = project();
    let older = "--set model.text_mask_padding=false --set model.pe_attn_head=1";
    project
        .succeed(&format!("train speech.toml --data clips --out run {older} --set train.steps=20"));
    project.succeed("export run --out m.safetensors");
    let speak = |weights: &str| {
        let line = format!(
            "speak {weights} --reference clips/8.wav --reference-text abc.cab --text cab --steps 2 --vocoder none --out a.wav"
        );
        (project.succeed(&line).stderr, fs::read(project.path("a.wav")).unwrap())
    };
    let expected = speak("m.safetensors --config m.yaml").1;

    // Make the file look older than F5-TTS v1: such files also hold the mel spectrogram's buffers.
    let mut tensors =
        candle_core::safetensors::load(project.path("m.safetensors"), &Device::Cpu).unwrap();
    tensors.insert(
        "ema_model.mel_spec.mel_stft.spectrogram.window".into(),
        Tensor::new(&[0f32], &Device::Cpu).unwrap(),
    );
    candle_core::safetensors::save(&tensors, project.path("old.safetensors")).unwrap();
    let as_v1 = "old.safetensors --set text.vocab=m.vocab.txt";
    let (stderr, found) = speak(&format!("{as_v1} --config speech.toml"));
    assert!(stderr.contains("before F5-TTS v1") && found == expected, "{stderr}");
    project.is_refused(
        &format!("train speech.toml --data clips --out tuned --init {as_v1}"),
        &["f5_base"],
    );
    fs::remove_file(project.path("m.yaml")).unwrap();
    project
        .is_refused("speak m.safetensors --text a --seconds 1 --out b.wav", &["--preset f5_base"]);
}

#[test]
fn upstreams_configs_are_translated_and_other_models_refused_by_name() {
    let project = Project::new();
    let write = |backbone: &str, vocoder: &str| {
        let yaml = format!(
            "optim: {{learning_rate: 1e-5}}\nckpts: {{logger: wandb}}\nmodel:\n  backbone: {backbone}\n  \
             arch: {{depth: 7}}\n  mel_spec: {{mel_spec_type: {vocoder}}}\n"
        );
        fs::write(project.path("f5.yaml"), yaml).unwrap();
    };
    write("DiT", "vocos");
    let outcome = project.succeed("config f5.yaml");
    let has = |key: &str, value: &str| {
        outcome.stdout.lines().any(|line| line.contains(key) && line.contains(value))
    };
    assert!(has("depth", "= 7") && outcome.stderr.contains("TensorBoard"), "{}", outcome.stdout);
    write("UNetT", "vocos");
    project.is_refused("config f5.yaml", &["E2-TTS"]);
    write("DiT", "bigvgan");
    project.is_refused("config f5.yaml", &["BigVGAN"]);
}

#[test]
fn weights_are_found_by_name_in_hugging_faces_cache() {
    let (project, cache) = (project(), "hub/models--me--voice");
    project.succeed(TRAIN);
    project.succeed(&format!("export run --out {cache}/snapshots/abc/m.safetensors"));
    fs::create_dir(project.path(&format!("{cache}/refs"))).unwrap();
    fs::write(project.path(&format!("{cache}/refs/main")), "abc").unwrap();
    let speak = |name: &str| {
        let config = format!("{cache}/snapshots/abc/m.yaml");
        let mut command = project.command(&format!(
            "speak hf://{name} --config {config} {SPEAK} --vocoder none --out a.wav"
        ));
        command.envs([("HF_HUB_CACHE", "hub"), ("HF_HUB_OFFLINE", "1")]);
        let output = command.env("HOME", project.path("home")).output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    };
    let (status, stderr) = speak("me/voice/m.safetensors");
    assert_eq!(status, Some(0), "{stderr}");
    for (name, expected) in [("me/other/m.pt", "HF_HUB_OFFLINE"), ("me/../m.pt", "OWNER/MODEL")] {
        let (status, stderr) = speak(name);
        assert!(status == Some(2) && stderr.contains(expected), "{stderr}");
    }
}
