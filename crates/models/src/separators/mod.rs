//! Source separators, and the registry of their families. A family is one folder here.

pub mod apollo;
pub mod bandit;
pub mod conformer;
pub mod demucs;
mod family;
pub mod mamba;
pub mod mdx23c;
mod network;
pub mod roformer;
pub mod scnet;
mod stems;

pub use self::{
    family::{Architecture, Built, Family, MsstKeys, MsstLayout, MsstModel, Settings},
    network::{Blend, Separator, SeparatorShape},
    stems::StemWeights,
};

/// The built-in families. A config that names none gets the first.
pub const FAMILIES: &[Family] = &[
    mdx23c::FAMILY,
    demucs::HYBRID_TRANSFORMER,
    demucs::HYBRID,
    roformer::BAND_SPLIT,
    roformer::MEL_BAND,
    scnet::FAMILY,
    scnet::MASKED,
    scnet::WITH_TRANSFORMERS,
    conformer::BAND_SPLIT,
    conformer::MEL_BAND,
    mamba::FAMILY,
    bandit::FIRST,
    bandit::SECOND,
    apollo::FAMILY,
];
