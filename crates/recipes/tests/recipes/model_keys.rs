//! MSST's ways of naming a model and its arguments.

use consort_recipes::{
    config::{Layer, preset},
    separation::Config,
};
use serde_json::json;

const DEMUCS: &str = "
audio: {chunk_size: 44100, hop_length: 1024}
training: {instruments: [a, b], samplerate: 22050, segment: 1.5, channels: 1}
model: hdemucs
hdemucs: {depth: 5, dconv_init: 1e-3, cac: True, multi_freqs: [], wiener_iters: 0}
htdemucs: {depth: 3}
";
const ROFORMER: &str = "
audio: {chunk_size: 44100, n_fft: 4096, num_channels: 2}
training: {instruments: [a, b], target_instrument: a}
model:
  {dim: &size 32, dim_head: *size, stereo: true, num_stems: 1, sage_attention: true, use_torch_checkpoint: true,
   freqs_per_bands: !!python/tuple [25, 1000]}
";

fn read(text: &str, assignments: &[&str]) -> Result<Config, String> {
    let file = tempfile::Builder::new().suffix(".yaml").tempfile().unwrap();
    std::fs::write(&file, text).unwrap();
    let layers = [Layer::file(file.path()).unwrap(), Layer::assignments(assignments).unwrap()];
    Config::for_training(&layers).map(|it| it.into_config()).map_err(|error| error.to_string())
}

#[test]
fn a_demucs_config_names_its_section_and_its_chunks() {
    for assignments in [&[][..], &["model.type=htdemucs"], &["model.type=hdemucs"]] {
        let Config { model, audio, inference, .. } = read(DEMUCS, assignments).unwrap();
        let found =
            ["type", "depth", "dconv_init", "dconv_comp"].map(|key| json!(model)[key].clone());
        assert_eq!(json!(found), json!(["hdemucs", 5, 1e-3, 4.0]));
        assert_eq!(
            (audio.sample_rate, audio.channels, inference.chunk_size),
            (22_050, 1, Some(33_075))
        );
    }
}

#[test]
fn a_roformer_is_detected_by_its_keys_and_follows_the_stems() {
    let config = read(ROFORMER, &["stems.target=null", "stems.names=a,b,c"]).unwrap();
    let found = ["type", "dim_head", "stft_n_fft"].map(|key| json!(config.model)[key].clone());
    assert_eq!(json!(found), json!(["bs_roformer", 32, 2048]));
    assert!(config.batch.recompute && config.targets().len() == 3);

    let with_all_heads = read(&ROFORMER.replace("num_stems: 1", "num_stems: 2"), &[]).unwrap();
    assert_eq!(with_all_heads.targets(), ["a"]);
}

#[test]
fn errors_name_their_key_and_the_fix() {
    let cases = [
        (ROFORMER, "model.type=torchseg", "Consort has: mdx23c, htdemucs, hdemucs, bs_roformer"),
        (ROFORMER, "model.deph=3", "did you mean model.depth?"),
        (ROFORMER, "model.heads=many", "model.heads cannot be \"many\""),
        (ROFORMER, "model.stft_n_fft=4096", "adds up to 1025, but stft_n_fft gives 2049 bins"),
        (
            ROFORMER,
            "model.stft_window_fn=hamming",
            "model.stft_window_fn is \"hamming\" (from --set), which Consort lacks",
        ),
        (ROFORMER, "audio.chunk_size=2000", "need 2049 samples or more"),
        (&ROFORMER.replace("num_stems: 1", "num_stems: 3"), "model.depth=1", "give 1 to estimate"),
        (
            &ROFORMER.replace("stereo: true", "stereo: false"),
            "model.depth=1",
            "audio.num_channels is 2",
        ),
        (DEMUCS, "hdemucs.multi_freqs=[0.5]", "it has only []"),
        (
            &DEMUCS.replace("model: hdemucs", "model: demucs"),
            "model.depth=1",
            "no model type \"demucs\"",
        ),
    ];
    for (text, assignment, expected) in cases {
        let message = read(text, &[assignment]).unwrap_err();
        assert!(message.contains(expected), "{assignment}: {message}");
    }
}

#[test]
fn each_preset_has_its_family_and_survives_an_export_round_trip() {
    for family in consort_models::FAMILIES {
        for (name, _) in family.presets {
            let stems = Layer::assignments(&[if family.has_one_stem {
                "stems.names=a"
            } else {
                "stems.names=a,b"
            }])
            .unwrap();
            let config =
                Config::for_training(&[preset(name).unwrap(), stems]).unwrap().into_config();
            assert_eq!(json!(config.model)["type"], family.name);
            let again = read(&config.to_msst().unwrap(), &[]).unwrap();
            assert_eq!((again.model, again.audio), (config.model, config.audio));
        }
    }
}

#[test]
fn a_config_gets_the_family_with_the_most_of_its_keys() {
    for (arguments, expected) in [
        ("model: {num_bands: 60}", "mel_band_roformer"),
        ("model: {num_bands: 60, time_conformer_depth: 1}", "mel_band_conformer"),
        ("model: {time_conformer_depth: 1}", "bs_conformer"),
        ("model: {freqs_per_bands: [25, 1000], module_type: mamba2}", "bs_mamba2"),
        ("model: {num_dplayer: 2}", "scnet"),
        ("model: {num_dplayer: 2, tran_depth: 1}", "scnet_tran"),
        ("model: {band_specs: musical, n_sqm_modules: 1}", "bandit"),
        ("kwargs: {n_sqm_modules: 1}", "bandit_v2"),
    ] {
        let config = read(arguments, &[]).unwrap();
        assert_eq!(json!(config.model)["type"], expected);
        assert_eq!(config.batch.recompute, expected == "bandit_v2");
    }
}

#[test]
fn stems_that_a_family_cannot_give_are_refused() {
    let bandit = "{kwargs: {n_sqm_modules: 1, stems: [b, a]}, training: {instruments: [a, b]}}";
    assert!(read(bandit, &[]).unwrap_err().contains("training.instruments differ"));
    assert_eq!(read(bandit, &["stems.names=c,d,e"]).unwrap().targets().len(), 3);
    let apollo = "{model: {layer: 1}, training: {instruments: [a, b]}}";
    assert!(read(apollo, &[]).unwrap_err().contains("gives one stem"));
    assert_eq!(read(apollo, &["stems.target=a"]).unwrap().targets(), ["a"]);
}
