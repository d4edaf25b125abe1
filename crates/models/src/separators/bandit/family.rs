//! The registry entries of BandIt: presets, MSST keys and test cases.

use serde_json::json;

use super::{BanditConfig, BanditV2Config};
use crate::{Family, MsstKeys};

const MSST: MsstKeys = MsstKeys {
    fixed: &[
        ("in_channel", "1"),
        ("in_channels", "1"),
        ("band_specs", "\"musical\""),
        ("band_type", "\"musical\""),
        ("require_no_overlap", "false"),
        ("normalize_channel_independently", "false"),
        ("treat_channel_as_feature", "true"),
        ("hidden_activation", "\"Tanh\""),
        ("hidden_activation_kwargs", "null"),
        ("complex_mask", "true"),
        ("use_freq_weights", "true"),
        ("mult_add_mask", "false"),
        ("freeze_encoder", "false"),
        ("cond_dim", "0"),
        ("window_fn", "\"hann_window\""),
        ("wkwargs", "null"),
        ("power", "null"),
        ("center", "true"),
        ("onesided", "true"),
    ],
    ..MsstKeys::USUAL
};

/// BandIt: `model.type = "bandit"`.
pub const FIRST: Family = Family {
    presets: &[("bandit", include_str!("bandit.toml"))],
    msst: Some(MsstKeys {
        telling: &["band_specs"],
        inert: &[
            "require_no_gap",
            "normalize_input",
            "n_fft",
            "win_length",
            "hop_length",
            "normalized",
            "pad_mode",
        ],
        export: |model| json!({ "model": { "in_channel": 1, "band_specs": "musical", "stems": model.stems } }),
        ..MSST
    }),
    test_cases: &[
        r#"{"n_bands": 6, "n_sqm_modules": 1, "emb_dim": 8, "rnn_dim": 16, "mlp_dim": 12, "rnn_type": "GRU"}"#,
    ],
    ..Family::of::<BanditConfig>("bandit")
};

/// BandIt v2: `model.type = "bandit_v2"`.
pub const SECOND: Family = Family {
    presets: &[("bandit_v2", include_str!("bandit_v2.toml"))],
    msst: Some(MsstKeys {
        section: "kwargs",
        telling: &["band_type", "n_sqm_modules"],
        inert: &[
            "require_no_gap",
            "stft_precisions",
            "bandsplit_precisions",
            "tf_model_precisions",
            "mask_estim_precisions",
        ],
        always_recomputes: true,
        export: |model| json!({ "kwargs": { "in_channels": 1, "stems": model.stems } }),
        ..MSST
    }),
    test_cases: &[
        r#"{"n_bands": 5, "n_sqm_modules": 1, "emb_dim": 8, "rnn_dim": 6, "mlp_dim": 12, "bidirectional": false, "n_fft": 256,
            "win_length": 200, "hop_length": 100, "pad_mode": "reflect"}"#,
    ],
    ..Family::of::<BanditV2Config>("bandit_v2")
};
