//! The whole path of kNN-VC: storing, prematching, training a vocoder, converting and exporting.

use std::fs;

use crate::project::Project;

const STORE: &str = "store clips --encoder encoder --layer 2";
const TRAIN: &str = "train vocoder.toml --data matched --valid matched";

const CONFIG: &str = r#"
audio.segment_size = 1280
batch.global = 4
train.steps = 6
validation.every = 3

[model]
type = "hifigan"
hifi_dim = 8
upsample_initial_channel = 16
resblock_kernel_sizes = [3]
resblock_dilation_sizes = [[1, 2]]
discriminator_channels = 32
"#;

/// A project with a tiny WavLM encoder, and recordings of three speakers: three each of `a` and `b`, and one of `c`.
pub(crate) fn project() -> Project {
    let project = Project::new();
    ["clips", "encoder"].iter().for_each(|it| fs::create_dir(project.path(it)).unwrap());
    for (clip, speaker) in "aaabbbc".chars().enumerate() {
        project.write_tone_of(
            &format!("clips/{speaker}{clip}.wav"),
            500 + 650 * clip,
            0.13 * clip as f32 + 0.2,
        );
    }
    for name in ["config.json", "model.safetensors"] {
        let fixture = format!(
            "{}/../recipes/tests/recipes/fixtures/wavlm/{name}",
            env!("CARGO_MANIFEST_DIR")
        );
        fs::copy(fixture, project.path(&format!("encoder/{name}"))).unwrap();
    }
    fs::write(project.path("vocoder.toml"), CONFIG).unwrap();
    project
}

fn prepare(project: &Project, devices: &str) {
    let printed = project.succeed(&format!("{STORE} --out store {devices}")).stdout;
    assert!(printed.starts_with("store: 7 recordings (7 new)"), "{printed}");
    let stderr = project
        .succeed(&format!("prematch store --speaker-pattern ^. --out matched {devices}"))
        .stderr;
    assert!(stderr.contains("single recording, which is left out: c (c6.wav)"), "{stderr}");
}

#[cfg(unix)]
#[test]
fn ranks_and_a_resume_change_no_bit() {
    let project = project();
    prepare(&project, "--devices 2");
    let line = format!("{TRAIN} --set ema.decay=0.9");
    let trained = |run, starts| project.trained((&line, run), starts);
    let expected = trained("one", &[(1, 6)]);
    assert_eq!(expected.log.len(), 8);
    assert_eq!(trained("two", &[(2, 6)]), expected);
    assert_eq!(trained("resumed", &[(4, 3), (3, 6)]), expected);
    assert!(
        fs::read_to_string(project.path("two/report.html"))
            .unwrap()
            .contains("<figcaption>generated")
    );
    project.is_refused(&format!("{TRAIN} --out more --devices 5"), &["each of 5 devices"]);
}

#[test]
fn a_conversion_is_the_same_from_recordings_a_store_an_export_and_two_ranks() {
    let project = project();
    prepare(&project, "");
    project.succeed(&format!("{TRAIN} --out run"));
    project.succeed(&format!("{STORE} --trim --out voice"));
    project.succeed("export run --out out/g_6.pt");
    let convert = |line: &str| {
        project.succeed(&format!("convert {line} --out new/a.wav --overwrite"));
        let files = project.files("new");
        assert_eq!(files.len(), 1);
        files["a.wav"].clone()
    };
    let expected = convert("run clips/c6.wav --target clips");
    assert!(convert("run clips/c6.wav --target voice") == expected);
    assert!(
        convert(
            "out/g_6.pt clips/c6.wav --target voice --config out/g_6.json --encoder encoder --layer 2"
        ) == expected
    );
    assert!(!cfg!(unix) || convert("run clips/c6.wav --target clips --devices 2") == expected);
    assert!(convert("run clips/c6.wav --target clips/a1.wav clips/a2.wav") != expected);

    project.is_refused(
        "convert run clips/c6.wav --target voice --layer 1 --out a.wav",
        &["another encoder"],
    );
    project.is_refused(
        "convert run clips/c6.wav --target clips --out clips/a0.wav",
        &["one of the command's inputs"],
    );
    project
        .is_refused("separate run clips --out stems", &["needs a separator", "`consort convert`"]);
    let stderr = project.succeed(&format!("{TRAIN} --out tuned --init out/g_6.pt")).stderr;
    assert!(stderr.contains("discriminators start afresh"), "{stderr}");
    project.write_tone_of("clips/a1.wav", 5000, 0.3);
    project.is_refused(&format!("{TRAIN} --out other"), &["a1.wav has changed"]);
}

#[test]
fn a_folder_is_converted_like_its_files_by_a_vocoder_at_another_sample_rate() {
    let project = project();
    prepare(&project, "");
    let rates = "--set audio.sample_rate=24000 --set audio.hop_length=480 --set audio.segment_size=1920 \
                 --set model.upsample_rates=[20,24] --set model.upsample_kernel_sizes=[40,24] --set train.steps=1";
    project.succeed(&format!("{TRAIN} --out run {rates}"));
    project.is_refused(
        &format!("{TRAIN} --out wrong {rates} --set audio.sample_rate=22050"),
        &["50 frames a second"],
    );
    project.succeed("convert run clips/c6.wav --target store --out one.wav");
    let record = project.succeed("inspect one.wav --json").stdout;
    assert!(
        record.contains("\"sample_rate\":24000")
            && record.contains(&format!("\"frames\":{}", 27 * 480)),
        "{record}"
    );

    let line = "convert run clips --target store --out all";
    project.succeed(&format!("{line} --devices {}", if cfg!(unix) { 2 } else { 1 }));
    assert!(
        project.files("all").len() == 7
            && project.files("all")["c6.wav"] == fs::read(project.path("one.wav")).unwrap()
    );
    fs::remove_file(project.path("all/a1.wav")).unwrap();
    assert!(project.succeed(line).stderr.contains("6 of 7 recordings are finished"));
    project.is_refused("convert run clips/c6.wav --out two.wav", &["--target"]);
}

#[test]
fn a_bad_recording_is_reported_and_the_others_are_stored() {
    let project = project();
    project.write_nan("clips/b.wav");
    project.is_refused(&format!("{STORE} --out store"), &["1 of the recordings"]);
    fs::remove_file(project.path("clips/b.wav")).unwrap();
    assert!(
        project.succeed(&format!("{STORE} --out store")).stdout.contains("7 recordings (0 new)")
    );
    project.is_refused(&format!("{STORE} --out clips"), &["not empty"]);
    project.is_refused("store clips --encoder encoder --out other", &["no layer 6"]);
}

#[test]
fn recordings_train_a_vocoder_of_spectrograms_from_upstreams_json() {
    let project = project();
    let json = r#"{"resblock": "2", "upsample_rates": [20, 16], "upsample_kernel_sizes": [40, 16], "batch_size": 2,
        "upsample_initial_channel": 8, "adam_b1": 0.5, "segment_size": 1280, "num_gpus": 0}"#;
    fs::write(project.path("up.json"), json).unwrap();
    let line = "train up.json --data clips --out run --set model.discriminator_channels=32 --set train.steps=2";
    assert!(project.succeed(line).stderr.contains("spectrograms of 80 bands"));
    let config = fs::read_to_string(project.path("run/config.toml")).unwrap();
    for part in ["betas = [0.5, 0.99]", "hifi_dim = 0", "step_size = 4", "gamma = 0.999"] {
        assert!(config.contains(part), "no {part} in {config}");
    }
    project.is_refused(
        "convert run clips/c6.wav --target clips --out a.wav",
        &["trained on spectrograms"],
    );
    project.succeed("convert run clips/c6.wav --out again.flac");
    assert!(project.succeed("inspect again.flac --json").stdout.contains("\"frames\":8640"));
    let error =
        |flags: &str| project.succeed(&format!("validate run --valid clips/c6.wav {flags}")).stdout;
    assert_ne!(error("--set audio.fmax_for_loss=2000"), error(""));
    project.is_refused("config up.json --set audio.hop_length=256", &["multiply to 320"]);
}
