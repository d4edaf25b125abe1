//! The commands and flags of MSST (Music-Source-Separation-Training) work with `consort`.

use std::fs;

use serde_json::{Value, json};

use crate::project::{Project, TRAIN};

const MODEL: &str = "--model_type mdx23c --config_path tiny.yaml";

/// The output of `consort config --json`: each key's value, and the file or flag that set it.
fn settings(project: &Project, flags: &str) -> Value {
    serde_json::from_str(&project.succeed(&format!("config {flags} --json")).stdout).unwrap()
}

#[test]
fn the_three_commands_do_what_consorts_own_do() {
    let project = Project::new();
    project.succeed(&format!("{TRAIN} --set train.seed=3"));
    project.succeed(&format!(
        "train {MODEL} --results_path results/ --data_path train --valid_path valid --seed 3 \
         --dataset_type 1 --num_workers 4 --device_ids 0 --start_check_point="
    ));
    let weights = |run| fs::read(project.path(run).join("checkpoints/step-6/model.safetensors"));
    assert!(weights("results").unwrap() == weights("run").unwrap());

    project.succeed("export run --out model.ckpt");
    let trained = format!("{MODEL} --start_check_point model.ckpt");
    let scores = |line: &str| {
        serde_json::from_str::<Value>(&project.succeed(line).stdout).unwrap()["metrics"].clone()
    };
    let native = scores("validate run --metrics si_sdr,l1_freq --set inference.tta=true --json");
    let flags = "--valid_path valid --metrics si_sdr l1_freq --use_tta --store_dir scored --json";
    assert_eq!(scores(&format!("valid {trained} {flags}")), native);
    assert_eq!(scores("valid --metrics si_sdr l1_freq --use_tta run --json"), native);
    assert_ne!(scores("valid run --metrics si_sdr l1_freq --json"), native);
    assert!(project.path("scored/results.txt").is_file());

    fs::write(project.path("valid/bad.wav"), "not audio").unwrap();
    project.succeed(
        "separate run valid --out own --instrumental --tta --set inference.bigshifts=2 \
         --format flac16 --name model/{file_name}_{stem} --allow-bad-files",
    );
    project.succeed(&format!(
        "inference --input_folder valid {trained} --store_dir theirs --extract_instrumental \
         --use_tta --bigshifts 2 --flac_file --pcm_type PCM_16 --skip_errors \
         --filename_template {{model}}/{{file_name}}_{{instr}}"
    ));
    assert!(project.files("own").len() == 6 && project.files("theirs") == project.files("own"));

    let stems = "own/model/low_low.flac own/model/low_high.flac";
    project.succeed(&format!("ensemble {stems} --weights 2,1 --type avg_fft --out own.wav"));
    project.succeed(&format!("ensemble --weights 2 1 --files {stems} --type avg_fft"));
    assert!(
        fs::read(project.path("res.wav")).unwrap() == fs::read(project.path("own.wav")).unwrap()
    );
}

#[test]
fn training_flags_become_settings_that_name_them() {
    let found = settings(
        &Project::new(),
        &format!(
            "{MODEL} --data_path a b --data c --valid_path=d --dataset_type 4 --device_ids 2 0 3 \
             --loss l1_loss mse_loss --mse_loss_coef 1e-2 --metrics si_sdr fullness --pre_valid \
             --metric_for_scheduler k_sdr --freeze_layers first encoder_blocks.0 --seed 1 --seed 2 \
             --start_check_point x.ckpt --checkpoint_exclude_prefixes final --train_lora_peft \
             --lora_checkpoint_loralib a,b.ckpt --save_weights_every_epoch --results_path out"
        ),
    );
    for (key, value, layer) in [
        ("data.train", json!(["a", "b", "c"]), "--data"),
        ("data.valid", json!(["d"]), "--valid"),
        ("data.layout", json!("aligned"), "--dataset-type"),
        ("dist.devices", json!(3), "--device_ids"),
        ("runtime.cards", json!([2, 0, 3]), "--device_ids"),
        ("batch.global", json!(6), "tiny.yaml: training.batch_size"),
        ("loss.names", json!(["l1", "mse"]), "--loss"),
        ("loss.weights.mse", json!(0.01), "--mse_loss_coef"),
        ("metrics.names", json!(["si_sdr", "fullness"]), "--metrics"),
        ("validation.at_start", json!(true), "--pre_valid"),
        ("validation.metric", json!("k_sdr"), "--metric_for_scheduler"),
        ("train.freeze", json!(["first*", "encoder_blocks.0*"]), "--freeze_layers"),
        ("train.seed", json!(2), "--seed"),
        ("init.new_heads", json!(true), "--start_check_point"),
        ("init.skip", json!(["final*"]), "--checkpoint_exclude_prefixes"),
        ("lora.enable", json!(true), "--train_lora_peft"),
        ("lora.adapters", json!("a,b.ckpt"), "--lora_checkpoint_loralib"),
        ("checkpoint.keep", json!(1_000_000), "--save_weights_every_epoch"),
    ] {
        assert_eq!(found[key], json!({"value": value, "layer": layer}), "{key}");
    }
}

#[test]
fn consorts_own_flags_win_and_a_config_beats_model_type() {
    let project = Project::new();
    fs::write(project.path("more.yaml"), "training: {model_type: mdx23c, lr: 0.5}").unwrap();
    let flags = "--set train.seed=1 --seed 2 --devices 2 --device_ids 0 --model_type hdemucs \
                 --config_path tiny.yaml --pin_memory more.yaml";
    let found = settings(&project, flags);
    let keys = ["train.seed", "dist.devices", "model.type", "optimizer.lr"];
    assert_eq!(json!(keys.map(|key| &found[key]["value"])), json!([1, 2, "mdx23c", 0.5]));
    let stderr = project.run(&format!("config {flags}")).stderr;
    assert!(stderr.contains("--model_type hdemucs is overridden"));

    let strict = settings(&project, "--start_check_point x --load_only_compatible_weights");
    assert_eq!(strict["init.new_heads"]["value"], false);
    let losses = |flags| settings(&project, flags)["loss.names"]["value"].clone();
    assert_eq!(losses("--use_standard_loss"), json!(["masked"]));
    assert_eq!(losses("--use_standard_loss --loss l1_loss"), json!(["l1"]));
    assert_eq!(losses("--use_multistft_loss --use_mse_loss"), json!(["multistft", "mse"]));
}

#[test]
fn a_roformer_keeps_its_own_loss_without_use_standard_loss() {
    let project = Project::new();
    fs::write(project.path("bs.yaml"), "training: {model_type: bs_roformer}").unwrap();
    for model in ["--model_type mel_band_roformer", "--config_path bs.yaml"] {
        let line = format!("{model} --loss l1_loss");
        assert_eq!(settings(&project, &line)["loss.names"]["value"], json!([]));
        assert!(project.run(&format!("config {line}")).stderr.contains("--loss has no effect"));
        let told = settings(&project, &format!("{line} --use_standard_loss"));
        assert_eq!(told["loss.names"]["value"], json!(["l1"]));
    }
}

#[test]
fn each_ignored_flag_is_named_without_its_value() {
    let project = Project::new();
    let tracking = "--experiment secret --run_name secret";
    for (command, ignored) in [
        (
            TRAIN,
            "--num_workers 2 --pin_memory --persistent_workers --prefetch_factor 2 --safe_mode \
             --load_optimizer --load_scheduler --load_epoch --load_best_metric --load_all_metrics \
             --load_all_losses --wandb_key secret --wandb_offline --wandb_project secret \
             --wandb_group secret --wandb_run_name secret --wandb_tags --wandb_dir secret \
             --each_metrics_in_name --set_per_process_memory_fraction --launcher ddp",
        ),
        (
            "valid run --force_cpu",
            "--draw_spectro 3 --device_ids 0 1 --num_workers 1 --pin_memory \
             --extension flac --verbose",
        ),
        ("inference run valid --out stems --force_cpu", "--device_ids 0 --disable_detailed_pbar"),
    ] {
        let stderr = project.succeed(&format!("{command} {ignored} {tracking}")).stderr;
        let notes = stderr.lines().filter(|line| line.starts_with("ignored, because "));
        let mut named =
            Vec::from_iter(notes.flat_map(|it| it.rsplit(": ").next().unwrap().split(", ")));
        let words = ignored.split_whitespace().chain(tracking.split_whitespace());
        let mut given = Vec::from_iter(words.filter(|word| word.starts_with("--")));
        named.sort_unstable();
        given.sort_unstable();
        assert_eq!(named, given);
        assert!(!stderr.contains("secret"), "{stderr}");
    }
}

#[test]
fn a_wrong_line_is_refused_by_the_flags_own_name() {
    let project = Project::new();
    for (flags, expected) in [
        ("--seed many", &["--seed", "train.seed"][..]),
        ("--seed", &["--seed needs a value"]),
        ("--pre_valid=no", &["--pre_valid takes no value"]),
        ("--loss l3_loss", &["--loss", "l3_loss"]),
        ("--device_ids 0 0", &["--device_ids", "distinct"]),
        ("--model_type torchseg", &["--model_type", "torchseg", "mdx23c"]),
        ("--lora_checkpoint_peft a --lora_checkpoint_loralib b", &["not both"]),
        ("--use_tta", &["--use_tta"]),
    ] {
        project.is_refused(&format!("config --config_path tiny.yaml {flags}"), expected);
    }
    project.is_refused("inference run valid --out stems --pcm_type PCM_8", &["PCM_8", "PCM_16"]);
    project.is_refused("inference --input_folder valid --store_dir x", &["--start_check_point"]);
}
