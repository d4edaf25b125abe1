//! The registry entries of the Conformers: presets, MSST keys and test cases.

use super::{BsConformerConfig, MelBandConformerConfig};
use crate::{
    Family, MsstKeys,
    separators::roformer::{MSST, export_mel_bands},
};

/// BS-Conformer: `model.type = "bs_conformer"`.
pub const BAND_SPLIT: Family = Family {
    presets: &[("bs_conformer", include_str!("bs_conformer.toml"))],
    msst: Some(MsstKeys {
        telling: &["freqs_per_bands", "time_conformer_depth", "freq_conformer_depth"],
        ..MSST
    }),
    test_cases: &[
        r#"{"dim": 16, "depth": 1, "heads": 2, "dim_head": 8, "time_conformer_depth": 1, "freq_conformer_depth": 1,
            "conv_kernel_size": 5, "ff_mult": 2, "ff_dropout": 0.1, "stft_n_fft": 256, "stft_win_length": 256, "stft_hop_length": 110,
            "multi_stft_resolutions_window_sizes": [512, 128], "freqs_per_bands": [2, 2, 4, 8, 16, 32, 65]}"#,
    ],
    test_loss: "own",
    ..Family::of::<BsConformerConfig>("bs_conformer")
};

/// Mel-Band Conformer: `model.type = "mel_band_conformer"`.
pub const MEL_BAND: Family = Family {
    presets: &[("mel_band_conformer", include_str!("mel_band_conformer.toml"))],
    msst: Some(MsstKeys {
        telling: &["num_bands", "time_conformer_depth", "freq_conformer_depth"],
        export: export_mel_bands,
        ..MSST
    }),
    test_cases: &[
        r#"{"dim": 16, "depth": 1, "heads": 2, "dim_head": 8, "time_conformer_depth": 1, "freq_conformer_depth": 1,
            "conv_kernel_size": 5, "conv_dropout": 0.2, "stft_n_fft": 256, "stft_win_length": 256, "stft_hop_length": 110,
            "multi_stft_resolutions_window_sizes": [512, 128], "multi_stft_hop_size": 50, "num_bands": 8, "sample_rate": 16000}"#,
    ],
    test_loss: "own",
    ..Family::of::<MelBandConformerConfig>("mel_band_conformer")
};
