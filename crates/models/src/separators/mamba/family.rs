//! BS-Mamba2's registry entry: presets, MSST keys and test cases.

use super::BsMamba2Config;
use crate::{Family, MsstKeys, separators::roformer::MSST};

/// BS-Mamba2: `model.type = "bs_mamba2"`.
pub const FAMILY: Family = Family {
    presets: &[("bs_mamba2", include_str!("bs_mamba2.toml"))],
    msst: Some(MsstKeys {
        // The last key is an older Mamba model's, whose configs are then refused for their keys.
        telling: &[
            "freqs_per_bands",
            "module_type",
            "time_module_depth",
            "freq_module_depth",
            "num_repeat_mask",
        ],
        inert: &["flash_attn", "audio_cfg*"],
        fixed: &[("mamba_gmlp", "false")],
        ..MSST
    }),
    test_cases: &[
        r#"{"dim": 16, "depth": 1, "module_type": "mamba2-roformer", "heads": 2, "dim_head": 8, "stft_n_fft": 256,
            "stft_win_length": 256, "stft_hop_length": 128, "multi_stft_resolutions_window_sizes": [512], "freqs_per_bands": [9, 40, 80]}"#,
    ],
    test_loss: "own",
    ..Family::of::<BsMamba2Config>("bs_mamba2")
};
