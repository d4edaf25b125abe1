//! Each op's GPU kernel launches and library calls. A module with the same name as a CPU kernel module has the same
//! function signatures.

pub(crate) mod activation;
pub(crate) mod adam;
pub(crate) mod attention;
pub(crate) mod broadcast;
pub(crate) mod channels_last;
pub(crate) mod conv;
pub(crate) mod copy;
pub(crate) mod depthwise_steps;
pub(crate) mod distance;
pub(crate) mod dropout;
pub(crate) mod elementwise;
pub(crate) mod filter;
pub(crate) mod fused_attention;
pub(crate) mod layer_norm;
pub(crate) mod linear;
pub(crate) mod lstm;
pub(crate) mod magnitudes;
pub(crate) mod norm;
pub(crate) mod polar;
mod product;
pub(crate) mod quantile;
pub(crate) mod scan;
pub(crate) mod stft;
pub(crate) mod tally;

pub(crate) use filter as depthwise;

/// The most elements that one warp sums.
const PIECE_LEN: usize = 1024;
