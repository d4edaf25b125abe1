//! Whisper's special tokens, and turning its other tokens into text.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;

/// The keys of `generation_config.json` that greedy decoding needs.
#[derive(Deserialize)]
pub(super) struct SpecialTokens {
    pub(super) decoder_start_token_id: usize,
    pub(super) eos_token_id: usize,
    pub(super) no_timestamps_token_id: usize,
    /// Names such as `<|en|>`. An English-only model has none.
    #[serde(default)]
    pub(super) lang_to_id: BTreeMap<String, usize>,
    #[serde(default)]
    pub(super) task_to_id: BTreeMap<String, usize>,
    #[serde(default)]
    pub(super) suppress_tokens: Vec<usize>,
    #[serde(default)]
    pub(super) begin_suppress_tokens: Vec<usize>,
}

/// The bytes of each token.
pub(super) struct Vocabulary(HashMap<usize, Vec<u8>>);

impl Vocabulary {
    /// `vocab.json` spells a byte as itself if it is visible in Latin-1, and the others in order from U+0100 on.
    pub(super) fn new(ids: HashMap<String, usize>) -> Self {
        let is_visible = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..);
        let hidden = Vec::from_iter((0..=u8::MAX).filter(|byte| !is_visible(byte)));
        let byte_of = |letter: char| {
            u8::try_from(letter).ok().or_else(|| hidden.get(letter as usize - 256).copied())
        };
        Self(
            ids.into_iter()
                .map(|(token, id)| (id, token.chars().filter_map(byte_of).collect()))
                .collect(),
        )
    }

    pub(super) fn text(&self, tokens: &[usize]) -> String {
        let bytes =
            Vec::from_iter(tokens.iter().filter_map(|token| self.0.get(token)).flatten().copied());
        String::from_utf8_lossy(&bytes).trim().to_owned()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_letter_may_span_two_tokens() {
        let ids =
            [("ĠÐ", 0), ("Ķ", 1), ("Ð°", 2), ("Ġ!", 3)].map(|(token, id)| (token.to_owned(), id));
        assert_eq!(super::Vocabulary::new(ids.into()).text(&[0, 1, 2, 3, 99]), "Да !");
    }
}
