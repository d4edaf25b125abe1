//! Apollo's registry entry: presets, MSST keys and test cases.

use super::ApolloConfig;
use crate::{Family, MsstKeys};

/// Apollo: `model.type = "apollo"`.
pub const FAMILY: Family = Family {
    presets: &[("apollo", include_str!("apollo.toml"))],
    msst: Some(MsstKeys { telling: &["layer"], ..MsstKeys::USUAL }),
    has_one_stem: true,
    test_cases: &[r#"{"sr": 16000, "win": 32, "feature_dim": 16, "layer": 1}"#],
    ..Family::of::<ApolloConfig>("apollo")
};
