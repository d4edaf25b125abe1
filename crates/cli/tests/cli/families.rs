//! What only some families of separators have: named or mixed stems, tied weights, a codec, and discriminators.

use std::fs;

use consort_recipes::Trained;

use crate::project::Project;

const SONGS: &str = "--data train --valid valid --set audio.sample_rate=8000 --set audio.chunk_size=1200 --set train.steps=2 \
    --set batch.global=2 --set batch.micro=1";

/// A project whose `model.toml` has this `model` section.
fn project_with(model: &str) -> Project {
    let project = Project::new();
    fs::write(project.path("model.toml"), format!("model = {{ {model} }}")).unwrap();
    project
}

fn names_in(project: &Project, weights: &str) -> Vec<String> {
    Trained::open(&project.path(weights)).unwrap().weights().keys().cloned().collect()
}

#[test]
fn bandit_exports_upstreams_names_and_fine_tunes_by_the_stems_names() {
    let project = project_with(
        "type = 'bandit_v2', n_bands = 4, n_sqm_modules = 1, emb_dim = 4, rnn_dim = 4, mlp_dim = 4",
    );
    project.succeed(&format!("train model.toml {SONGS} --out run"));
    project.succeed("export run --out out.ckpt");
    fs::write(project.path("upstream.yaml"), "{cls: Bandit, kwargs: {n_sqm_modules: 1}}").unwrap();
    assert!(project.succeed("config upstream.yaml").stdout.contains("bandit_v2"));
    for name in
        ["low.norm_mlp.0.hidden.0.bias", "low.norm_mlp.0.combined.1.0.bias", "high.freq_weights/3"]
    {
        assert!(names_in(&project, "out.ckpt").contains(&format!("mask_estim.{name}")), "{name}");
    }
    assert_eq!(project.sdr("out.ckpt"), project.sdr("run"));
    let low = |flags: &str| {
        let scores =
            project.succeed(&format!("validate out.ckpt --valid valid --json {flags}")).stdout;
        scores.parse::<serde_json::Value>().unwrap()["metrics"]["sdr/low"].as_f64().unwrap()
    };
    assert_eq!(low("--set stems.target=low"), low(""));
    assert_eq!(low("--set stems.names=High,low"), low(""));
    let line = format!(
        "train model.toml {SONGS} --init out.ckpt --out tuned --set stems.names=low,rest --set stems.rest=rest"
    );
    let shown = project.succeed(&line).stderr;
    assert!(shown.contains("low carried over; rest starting fresh; high dropped"), "{shown}");
}

#[test]
fn one_stem_of_a_masked_scnet_does_not_run_without_the_others() {
    let project = project_with(
        "type = 'scnet_masked', dims = [4, 4], nfft = 256, win_size = 256, hop_size = 128, num_dplayer = 0",
    );
    project.succeed(&format!("train model.toml {SONGS} --out run"));
    project.is_refused("validate run --set stems.target=low", &["do not fit"]);
}

#[test]
fn scnet_with_transformers_trains_despite_its_unused_layer() {
    let project = project_with(
        "type = 'scnet_tran', dims = [4, 4], nfft = 256, win_size = 256, hop_size = 128, num_dplayer = 2, tran_heads = 1",
    );
    project.succeed(&format!("train model.toml {SONGS} --out run --set train.steps=7"));
    project.succeed("export run --out out.ckpt");
    assert!(names_in(&project, "out.ckpt").contains(&"first_conv.weight".into()));
}

#[test]
fn adversarial_training_ignores_the_devices_and_leaves_a_plain_model() {
    let project = project_with("type = 'apollo', sr = 8000, win = 20, feature_dim = 16, layer = 1");
    let line = format!(
        "train model.toml {SONGS} --set stems.target=low --set stems.names=low,high --set adversarial.enable=true --set validation.every=1"
    );
    let alone = project.trained((&line, "run"), &[(1, 2)]);
    assert_eq!(project.trained((&line, "shared"), &[(2, 1), (1, 2)]), alone);
    let step = alone.log.iter().find(|line| line["event"] == "step").unwrap().to_string();
    assert!(
        ["discriminators", "adversarial", "features"].iter().all(|part| step.contains(part)),
        "{step}"
    );
    project.succeed("export run --out out.ckpt");
    let has_discriminators = |weights| {
        names_in(&project, weights).iter().any(|name| name.starts_with("discriminators."))
    };
    assert!(has_discriminators("run") && !has_discriminators("out.ckpt"));
    assert_eq!(project.sdr("out.ckpt"), project.sdr("run"));
    project.succeed(&format!("{line} --init run --out adapted --set lora.enable=true"));
}

#[test]
fn a_codec_degrades_clean_clips_more_at_a_lower_bitrate() {
    let project = Project::new();
    let input_sdr = |kbps: u32| {
        let outcome = project.run(&format!(
            "train tiny.yaml --model mdx23c --set stems.names=[] --data train --codec mp3 --out run{kbps} \
             --set degrade.bitrate_min_kbps={kbps} --set degrade.bitrate_max_kbps={kbps}"
        ));
        let lacks_lame =
            outcome.stderr.contains("libmp3lame") && std::env::var_os("REQUIRE_LAME").is_none();
        (!lacks_lame).then(|| outcome.success())?;
        project
            .log(&format!("run{kbps}"))
            .into_iter()
            .find_map(|line| line["metrics"]["input_sdr"].as_f64())
            .or_else(|| panic!("no score"))
    };
    if let Some((low, high)) = input_sdr(8).zip(input_sdr(64)) {
        assert!(0.0 < low && low < high && high < 60.0, "{low} and {high}");
    }
}
