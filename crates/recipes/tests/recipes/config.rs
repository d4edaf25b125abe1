//! Config layers, MSST's keys, file encodings, and error messages.

use std::fs;

use consort_recipes::{
    Result,
    config::{Layer, Micro, Resolved, preset},
    separation::Config,
};
use serde_json::json;

/// An MSST config with every kind of key that upstream's configs have.
const MSST: &str = "\
audio:
  chunk_size: 15872
  n_fft: 2048
  hop_length: 512
  dim_f: 512
  dim_t: 32
  num_channels: 1
model:
  num_channels: 16
  num_scales: 3
  num_subbands: 2
  scale: [2, 2]
training:
  instruments: [vocals, other]
  target_instrument: null
  batch_size: 3
  gradient_accumulation_steps: 4
  num_epochs: 10
  num_steps: 1001
  lr: 1.0e-03
  optimizer: adamw
  grad_clip: 0
  coarse_loss_clip: false
  ema_momentum: 0.999
  use_amp: true
augmentations:
  mixup: true
  mixup_probs: [0.3, 0.1]
  mixup_loudness_min: 0.5
  all:
    random_polarity: 0.5
  vocals:
    random_polarity: 0
    pitch_shift: 0.1
    pitch_shift_min_semitones: -5
";

fn file(name: &str, bytes: impl AsRef<[u8]>) -> Result<Layer> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    Layer::file(&folder.path().join(name))
}

fn environment(variables: &[(&str, &str)]) -> Layer {
    Layer::environment(variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())))
}

fn msst_with(assignments: &[&str]) -> Result<Resolved<Config>> {
    Config::for_training(&[file("msst.yaml", MSST)?, Layer::assignments(assignments)?])
}

#[test]
fn msst_keys_become_consorts() {
    let resolved = msst_with(&[]).unwrap();
    let expected = json!({
        "audio.channels": 1, "model.n_fft": 2048, "model.num_channels": 16,
        "stems.names": ["vocals", "other"], "batch.micro": 3, "batch.global": 12,
        "train.steps": 2510, "validation.every": 251, "checkpoint.every": 251,
        "optimizer.name": "adamw", "optimizer.lr": 0.001, "loss.coarse": false,
        "schedule.patience": 10, "schedule.factor": 0.5,
        "augmentations.mixup_probs": [0.3, 0.1], "augmentations.vocals.random_polarity": 0.0,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(resolved.settings()[key].value, *value, "{key}");
    }
    assert!(resolved.settings()["optimizer.lr"].layer.ends_with("msst.yaml: training.lr"));
}

#[test]
fn msst_optimizers_and_schedulers_become_consorts() {
    let cases = [
        ("", json!({"ema.decay": 0.999, "schedule.name": "plateau"})),
        ("training.ema_momentum=null", json!({"ema.decay": 0.0})),
        ("training.num_warmup_steps=10", json!({"schedule.warmup_steps": 0})),
        (
            "training.scheduler=linear_scheduler training.num_warmup_steps=10 training.patience=7",
            json!({"schedule.name": "linear", "schedule.warmup_steps": 10}),
        ),
        (
            "training.scheduler=cosine_scheduler training.restart_cycle_epochs=3",
            json!({"schedule.name": "cosine", "schedule.cycles": 3}),
        ),
        (
            "training.optimizer=prodigy optimizer.decouple=no optimizer.d_coef=2 optimizer.slice_p=11",
            json!({"optimizer.decoupled_weight_decay": false, "optimizer.d_coef": 2.0}),
        ),
        (
            "training.optimizer=rmsprop optimizer.centered=yes optimizer.foreach=true",
            json!({"optimizer.name": "rmsprop", "optimizer.centered": true}),
        ),
        ("training.optimizer=muon", json!({"optimizer.lr": 0.001, "optimizer.adamw_lr": null})),
        (
            "training.optimizer=muon optimizer.muon_group.weight_decay=0.1 \
             optimizer.muon_group.weight_decouple=true optimizer.adam_group.betas=0.8,0.9",
            json!({
                "optimizer.lr": 0.02, "optimizer.weight_decay": 0.1, "optimizer.betas": [0.8, 0.9],
                "optimizer.adamw_lr": 3e-4, "optimizer.adamw_weight_decay": 0.0,
            }),
        ),
        (
            "training.optimizer=muon training.lr=1 optimizer.muon_group.lr=0.5 \
             optimizer.muon_group.use_adjusted_lr=true optimizer.adam_group.lr=0.25",
            json!({"optimizer.lr": 0.5, "optimizer.adamw_lr": 0.25, "optimizer.adjust_lr_fn": "original"}),
        ),
    ];
    for (assignments, expected) in cases {
        let resolved = msst_with(&Vec::from_iter(assignments.split_whitespace())).unwrap();
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(resolved.settings()[key].value, *value, "{assignments}: {key}");
        }
    }
    let cosine = Layer::assignments(&["schedule.name=cosine"]).unwrap();
    assert!(Config::for_training(&[preset("scnet").unwrap(), cosine]).is_ok());
}

#[test]
fn an_upstream_config_over_a_preset_keeps_its_optimizer_and_schedule() {
    let upstream = "training: {instruments: [vocals, other], lr: 0.0001}";
    let layers = [preset("small").unwrap(), file("msst.yaml", upstream).unwrap()];
    let resolved = Config::for_training(&layers).unwrap();
    let keys = ["optimizer.name", "schedule.name", "schedule.warmup_steps"];
    let values = keys.map(|key| resolved.settings()[key].value.clone());
    assert_eq!(values, [json!("adam"), json!("plateau"), json!(0)]);
}

#[test]
fn counts_follow_later_layers_unless_the_result_is_set_outright() {
    let counts = |assignments: &[&str]| {
        let Config { batch, trainer, .. } = msst_with(assignments).unwrap().into_config();
        let Some(Micro::Examples(micro)) = batch.micro else { panic!("{batch:?}") };
        (batch.global, Some(micro), trainer.train.steps)
    };
    assert_eq!(counts(&["training.num_epochs=2"]), (12, Some(3), 502));
    assert_eq!(counts(&["training.gradient_accumulation_steps=1"]), (3, Some(3), 10_010));
    assert_eq!(
        counts(&["batch.global=8", "training.batch_size=2", "train.steps=5"]),
        (8, Some(2), 5)
    );
    assert_eq!(counts(&["batch.micro=1"]), (12, Some(1), 2510));
    assert_eq!(counts(&["dist.devices=2"]), (24, Some(3), 2510));

    let alone =
        Layer::assignments(&["training.batch_size=2", "training.gradient_accumulation_steps=3"]);
    assert_eq!(Config::for_training(&[alone.unwrap()]).unwrap().into_config().batch.global, 6);
}

#[test]
fn each_layer_overrides_those_below_it() {
    let layers = [
        preset("small").unwrap(),
        file("own.toml", "[train]\nsteps = 1\nseed = 1\nmax_skipped = 1").unwrap(),
        environment(&[
            ("CONSORT_TRAIN_SEED", "2"),
            ("CONSORT_TRAIN__MAX_SKIPPED", "2"),
            ("CONSORT_BIN", "x"),
        ]),
        Layer::assignments(&["train.max_skipped=9", "train.max_skipped=3"]).unwrap(),
    ];
    let resolved = Config::for_training(&layers).unwrap();
    for (key, value, layer) in [
        ("audio.channels", 2, "default"),
        ("model.growth", 16, "preset small"),
        ("train.steps", 1, "own.toml"),
        ("train.seed", 2, "$CONSORT_TRAIN_SEED"),
        ("train.max_skipped", 3, "--set"),
    ] {
        let setting = &resolved.settings()[key];
        assert!(setting.value == value && setting.layer.ends_with(layer), "{key}: {setting:?}");
    }
}

#[test]
fn the_printed_config_reads_back_as_itself() {
    let names = r#"stems.names=["lead \"vox\"", bäss, no]"#;
    let printed = |assignments: &[&str]| msst_with(assignments).unwrap().to_string();
    let groups =
        "optimizer.groups=[{pattern: '*.bias', weight_decay: 0}, {pattern: a, lr_factor: '1e-1'}]";
    let assignments = [
        names,
        groups,
        "augmentations.bäss.random_inverse=1",
        "optimizer.eps=1e-20",
        "batch.global=6",
    ];
    let again =
        Config::for_training(&[file("printed.toml", printed(&assignments)).unwrap()]).unwrap();
    let config = again.into_config();
    assert_eq!(config, msst_with(&assignments).unwrap().into_config());
    assert_eq!(config.stems.names, ["lead \"vox\"", "bäss", "no"]);
    assert!(Config::for_training(&[preset("mdx23c").unwrap()]).is_ok());
}

#[test]
fn a_file_means_the_same_however_it_was_saved_or_typed() {
    let utf16: Vec<u8> =
        format!("\u{feff}{MSST}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants = [
        format!("\u{feff}{}", MSST.replace('\n', "\r\n")).into_bytes(),
        utf16,
        format!("---\n{MSST}inference:\n...\n").into_bytes(),
        MSST.replace("1.0e-03", "1e-3")
            .replace("1001", "1_001")
            .replace("15872", "15872.0")
            .into_bytes(),
        MSST.replace("1.0e-03", "'0.001'")
            .replace("true", "Yes")
            .replace("false", "False")
            .into_bytes(),
        MSST.replace("[0.3, 0.1]", "!!python/tuple\n    - 0.3\n    - 0.1")
            .replace("null", "~")
            .into_bytes(),
        MSST.replace("dim_f: 512", "dim_f: *hop")
            .replace("hop_length:", "hop_length: &hop")
            .into_bytes(),
        MSST.replace("grad_clip: 0", "grad_clip:")
            .replace("[vocals, other]", "vocals, other")
            .into_bytes(),
    ];
    let clean = msst_with(&[]).unwrap().into_config();
    for (index, bytes) in variants.iter().enumerate() {
        let config = file("variant.YML", bytes).and_then(|layer| Config::for_training(&[layer]));
        assert_eq!(
            config.unwrap_or_else(|error| panic!("{index}: {error}")).into_config(),
            clean,
            "{index}"
        );
    }
    for (name, text) in
        [("a.cfg", &b"a = 1\nb = [\n"[..]), ("a", b"a: 1\n b: 2"), ("a.yaml", b"a: 1\n# caf\xe9")]
    {
        let message = file(name, text).unwrap_err().to_string();
        assert!(message.contains("line 2") || message.contains("line 3"), "{message}");
    }
}

#[test]
fn an_error_names_its_layer_and_the_fix() {
    let load = |name, text: &str| file(name, text).and_then(|layer| Config::for_training(&[layer]));
    let cases = [
        (
            msst_with(&["train.stpes=5"]),
            "unknown key train.stpes (from --set); did you mean train.steps?",
        ),
        (msst_with(&["lr=0.1"]), "did you mean optimizer.lr?"),
        (msst_with(&["augmentations.bass.random_polarty=1"]), "random_polarity?"),
        (
            msst_with(&["augmentations.vocasl.random_inverse=1"]),
            "augmentations.vocasl (from --set) names no stem",
        ),
        (load("a.toml", "# nothing"), "holds no settings"),
        (msst_with(&["train=5"]), "train (from --set) is a section"),
        (msst_with(&["train.steps"]), "write it as key=value"),
        (
            msst_with(&["train.steps=-1"]),
            "train.steps cannot be -1 (from --set): expected a whole number",
        ),
        (msst_with(&["train.steps=0"]), "train.steps (from --set) is 0, but must be at least 1"),
        (msst_with(&["optimizer.lr=0,001"]), "expected a number"),
        (msst_with(&["training.optimizer=lion"]), "expected one of: adam, adamw, sgd"),
        (msst_with(&["training.optimizer=adago"]), "which Consort lacks; use muon"),
        (msst_with(&["training.my_note=1"]), "unknown key training.my_note"),
        (msst_with(&["training.scheduler=OneCycleLR"]), "expected one of: constant, linear"),
        (msst_with(&["optimizer.amsgrad=true"]), "optimizer.amsgrad (from --set) is not supported"),
        (
            msst_with(&["optimizer.momentum=0.9"]),
            "optimizer.momentum (from --set) is not read by adamw",
        ),
        (msst_with(&["optimizer.adam_group.lr=1"]), "is only read by muon"),
        (
            msst_with(&["training.optimizer=muon", "optimizer.muon_group.weight_decouple=false"]),
            "must be true",
        ),
        (
            msst_with(&["training.optimizer=muon", "optimizer.muon_group.momentun=0.9"]),
            "did you mean optimizer.muon_group.momentum?",
        ),
        (msst_with(&["optimizer.groups=[{pattern: a, lr: 1}]"]), "lr_factor"),
        (msst_with(&["optimizer.groups=bias"]), "a table of pattern"),
        (
            msst_with(&["training.lr=1", "optimizer.lr=2"]),
            "training.lr and optimizer.lr are one setting",
        ),
        (
            msst_with(&["optimizer.maximize=true"]),
            "optimizer.maximize (from --set) is not supported",
        ),
        (msst_with(&["model.type=torchseg", "model.sr=4"]), "Consort has: mdx23c"),
        (msst_with(&["audio.chunk_size=16000"]), "use 15872 or 19968"),
        (msst_with(&["stems.target=drums"]), "must be one of: vocals, other"),
        (msst_with(&["stems.names=[a, ../b]"]), "cannot be a stem's file name"),
        (
            Config::for_training(&[environment(&[("CONSORT_TRAIN_STEP", "1")])]),
            "(from $CONSORT_TRAIN_STEP)",
        ),
        (
            load("a.yaml", &MSST.replace("num_epochs", "num_epoch")),
            "did you mean training.num_epochs?",
        ),
        (load("a.yaml", "training: {num_epochs: 3}"), "needs training.num_steps"),
        (load("a.yaml", "train:\n  steps: 1\n  steps: 2\n"), "keep one"),
        (load("a.toml", "[train]\nsteps = \n"), "line 2"),
        (load("a.txt", "some notes"), "holds no settings"),
        (load("a.yaml", &"#".repeat(17 << 20)), "over 16 MiB"),
        (load("a.yaml", &format!("a: {}{}", "[".repeat(100), "]".repeat(100))), "a.yaml"),
        (load("a.toml", &format!("a = {}", "[".repeat(100_000))), "a.toml"),
    ];
    for (result, expected) in cases {
        let error = result.unwrap_err();
        let message = error.to_string();
        assert!(error.is_bad_input() && message.contains(expected), "{expected}: {message:.500}");
        assert!(message.len() < 1000, "{message:.500}");
    }
}

#[test]
fn a_key_that_msst_ignores_is_accepted_in_its_file() {
    let read =
        |text: &str| Config::for_training(&[file("a.yaml", text).unwrap()]).unwrap().into_config();
    let noted = MSST.replace("optimizer: adamw", "optimizer: adamw8bit\n  my_note: 1")
        + "\nwandb: {on: false}";
    assert_eq!(read(&noted), read(MSST));
}

#[test]
fn inference_ignores_what_only_training_would_reject() {
    let text = MSST.replace("optimizer: adamw", "optimizer: adago\n  normalize: true");
    let layers = [file("msst.yaml", text).unwrap()];
    assert!(Config::for_training(&layers).is_err());
    assert_eq!(Config::for_inference(&layers).unwrap().into_config().audio.channels, 1);
}

#[test]
fn a_number_in_single_precision_is_shown_as_it_was_typed() {
    let resolved = msst_with(&["reverb.max_peak=0.7"]).unwrap();
    assert_eq!(resolved.settings()["reverb.max_peak"].value, 0.7);
}

#[test]
fn a_layout_has_a_name_and_a_number() {
    let layout = |assignment| msst_with(&[assignment]).unwrap().into_config().data.layout;
    let aligned = ["data.layout=aligned", "data.layout=4"];
    assert_eq!(aligned.map(layout), [consort_data::Layout::Aligned; 2]);
}
