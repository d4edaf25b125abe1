//! The config of F5-TTS's diffusion transformer (DiT).

use consort_ops::section;
use serde::{Deserialize, Serialize};

use crate::setting::{check_multiple, check_ranges};

/// Groups of the convolutional position embedding.
pub(super) const POSITION_GROUPS: usize = 16;

section! {
    /// F5-TTS's `model.arch` section, with upstream's key names. The defaults are those of F5TTS_v1_Base.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(default)]
    #[non_exhaustive]
    pub struct F5Config {
        /// Hidden size of the transformer: a multiple of 16, from 16 to 16384.
        pub dim: usize = 1024,
        /// Number of transformer blocks, from 1 to 256.
        pub depth: usize = 22,
        /// Attention heads per block, from 1 to 256.
        pub heads: usize = 16,
        /// Size of each attention head: even, from 2 to 1024.
        pub dim_head: usize = 64,
        /// Hidden size of the feed-forward networks, as a multiple of `dim`, from 1 to 16.
        pub ff_mult: usize = 2,
        /// Dropout probability after attention and inside the feed-forward networks, from 0 to 0.99.
        pub dropout: f64 = 0.1,
        /// Size of the text token embedding: even, from 2 to 16384.
        pub text_dim: usize = 512,
        /// Number of ConvNeXt blocks applied to the text embedding, from 0 to 64.
        pub conv_layers: usize = 4,
        /// Whether the text blocks zero the frames after the last token. Use `false` for weights older than F5-TTS v1.
        pub text_mask_padding: bool = true,
        /// Heads with rotary embedding, from 0 to `heads`. Unset, all. Use 1 for weights older than F5-TTS v1.
        pub pe_attn_head: Option<usize> = None,
        /// Norm of each head's queries and keys: `rms_norm`. Unset, none.
        pub qk_norm: Option<QkNorm> = None,
        /// Whether the first block's input is joined to the last block's output, through a linear layer.
        pub long_skip_connection: bool = false,
        /// Whether batch padding can change a clip's output, as it does upstream. Padded frames then count in the text
        /// blocks' norm over time, and serve as attention keys.
        pub upstream_padding: bool = false,
        /// Whether attention masks padded frames when `upstream_padding` is on. If that is off, they are always masked.
        pub attn_mask_enabled: bool = false,
    }
}

/// A norm of attention's queries and keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum QkNorm {
    /// RMS norm, with one scale for all heads.
    RmsNorm,
}

impl F5Config {
    /// Returns an error for the first key with an invalid value.
    pub fn check(&self) -> crate::Result<()> {
        check_ranges([
            ("dim", self.dim, POSITION_GROUPS..=1 << 14),
            ("depth", self.depth, 1..=256),
            ("heads", self.heads, 1..=256),
            ("dim_head", self.dim_head, 2..=1024),
            ("ff_mult", self.ff_mult, 1..=16),
            ("text_dim", self.text_dim, 2..=1 << 14),
            ("conv_layers", self.conv_layers, 0..=64),
            ("pe_attn_head", self.pe_attn_head.unwrap_or(0), 0..=self.heads),
        ])?;
        check_ranges([("dropout", self.dropout, 0.0..=0.99)])?;
        check_multiple("dim", self.dim, POSITION_GROUPS)?;
        check_multiple("dim_head", self.dim_head, 2)?;
        check_multiple("text_dim", self.text_dim, 2)
    }
}
