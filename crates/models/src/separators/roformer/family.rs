//! The registry entries of the RoFormers: presets, MSST keys and test cases.

use serde_json::{Value, json};

use super::{BsRoformerConfig, MelBandRoformerConfig};
use crate::{Family, MsstKeys, MsstModel};

pub(crate) const MSST: MsstKeys = MsstKeys {
    inert: &["flash_attn", "sage_attention", "dim_freqs_in", "match_input_audio_length"],
    fixed: &[("stft_window_fn", "null")],
    tuples: &["freqs_per_bands", "multi_stft_resolutions_window_sizes"],
    has_own_loss: true,
    export: |model| {
        // Older versions of MSST do not have this argument.
        model.arguments.retain(|key, value| key != "use_pope" || *value == true);
        json!({ "model": { "stereo": model.channels == 2, "num_stems": model.stems.len() } })
    },
    ..MsstKeys::USUAL
};

pub(crate) fn export_mel_bands(model: &mut MsstModel) -> Value {
    let mut keys = (MSST.export)(model);
    keys["model"]["match_input_audio_length"] = true.into();
    keys
}

/// BS-RoFormer: `model.type = "bs_roformer"`.
pub const BAND_SPLIT: Family = Family {
    presets: &[
        ("bs_roformer", include_str!("bs_roformer.toml")),
        ("polarformer", include_str!("polarformer.toml")),
    ],
    msst: Some(MsstKeys { telling: &["freqs_per_bands"], ..MSST }),
    test_cases: &[
        r#"{"dim": 16, "depth": 2, "heads": 2, "dim_head": 8, "time_transformer_depth": 1, "freq_transformer_depth": 1,
            "attn_dropout": 0.1, "ff_dropout": 0.1, "stft_n_fft": 256, "stft_win_length": 256, "stft_hop_length": 110,
            "multi_stft_resolutions_window_sizes": [512, 128], "freqs_per_bands": [2, 2, 4, 8, 16, 32, 65]}"#,
        r#"{"dim": 8, "depth": 2, "heads": 2, "dim_head": 4, "linear_transformer_depth": 1, "skip_connection": true,
            "attn_dropout": 0.2, "stft_n_fft": 128, "stft_win_length": 128, "stft_hop_length": 60,
            "multi_stft_resolutions_window_sizes": [64], "multi_stft_hop_size": 32, "freqs_per_bands": [5, 20, 40]}"#,
        r#"{"dim": 8, "depth": 2, "heads": 2, "dim_head": 4, "use_pope": true, "stft_n_fft": 128, "stft_win_length": 128,
            "stft_hop_length": 60, "multi_stft_resolutions_window_sizes": [64], "multi_stft_hop_size": 32, "freqs_per_bands": [25, 40]}"#,
    ],
    test_loss: "own",
    ..Family::of::<BsRoformerConfig>("bs_roformer")
};

/// Mel-Band RoFormer: `model.type = "mel_band_roformer"`.
pub const MEL_BAND: Family = Family {
    presets: &[("mel_band_roformer", include_str!("mel_band_roformer.toml"))],
    msst: Some(MsstKeys { telling: &["num_bands"], export: export_mel_bands, ..MSST }),
    test_cases: &[
        r#"{"dim": 16, "depth": 2, "heads": 2, "dim_head": 8, "time_transformer_depth": 1, "freq_transformer_depth": 1,
            "attn_dropout": 0.1, "ff_dropout": 0.1, "stft_n_fft": 256, "stft_win_length": 256, "stft_hop_length": 110,
            "multi_stft_resolutions_window_sizes": [512, 128], "num_bands": 8, "sample_rate": 16000}"#,
    ],
    test_loss: "own",
    ..Family::of::<MelBandRoformerConfig>("mel_band_roformer")
};
