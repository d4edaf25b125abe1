//! The registry entries of SCNet and its variants: presets, MSST keys and test cases.

use serde_json::json;

use super::{ScnetConfig, ScnetMaskedConfig, ScnetTranConfig};
use crate::{Family, MsstKeys};

const MSST: MsstKeys = MsstKeys {
    telling: &["band_SR", "num_dplayer"],
    export: |model| json!({ "model": { "sources": model.stems, "audio_channels": model.channels } }),
    ..MsstKeys::USUAL
};

/// SCNet: `model.type = "scnet"`.
pub const FAMILY: Family = Family {
    presets: &[("scnet", include_str!("scnet.toml"))],
    msst: Some(MSST),
    test_cases: &[
        r#"{"dims": [4, 8, 8, 16], "nfft": 1024, "win_size": 1024, "hop_size": 256, "compress": 2, "num_dplayer": 2}"#,
        r#"{"dims": [4, 6, 8], "nfft": 256, "win_size": 256, "hop_size": 128, "compress": 2, "num_dplayer": 2,
            "band_kernel": [3, 4, 16]}"#,
    ],
    ..Family::of::<ScnetConfig>("scnet")
};

/// SCNet with masks: `model.type = "scnet_masked"`. Its configs look like SCNet's, so they must name the type.
pub const MASKED: Family = Family {
    presets: &[("scnet_masked", include_str!("scnet_masked.toml"))],
    msst: Some(MSST),
    test_cases: &[
        r#"{"dims": [4, 6, 8], "nfft": 256, "win_size": 256, "hop_size": 128, "compress": 2, "num_dplayer": 2}"#,
    ],
    ..Family::of::<ScnetMaskedConfig>("scnet_masked")
};

/// SCNet with transformers: `model.type = "scnet_tran"`.
pub const WITH_TRANSFORMERS: Family = Family {
    presets: &[("scnet_tran", include_str!("scnet_tran.toml"))],
    msst: Some(MsstKeys {
        telling: &["band_SR", "num_dplayer", "tran_depth", "tran_heads", "tran_dim_head"],
        inert: &["tran_flash_attn"],
        ..MSST
    }),
    test_cases: &[
        r#"{"dims": [4, 6, 8], "nfft": 256, "win_size": 256, "hop_size": 128, "compress": 2, "num_dplayer": 2, "tran_heads": 2,
            "tran_dim_head": 8, "tran_rotary_embedding_dim": 4, "tran_attn_dropout": 0.1}"#,
    ],
    ..Family::of::<ScnetTranConfig>("scnet_tran")
};
