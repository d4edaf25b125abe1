//! The front end that the released models have learnt: words by jieba, and Chinese as pinyin.

use std::sync::LazyLock;

use jieba_rs::Jieba;
use pinyin::ToPinyin;

static JIEBA: LazyLock<Jieba> = LazyLock::new(Jieba::new);

/// Each syllable is a token after a space, and so is each other character. A word of several ASCII
/// characters gets a space before it too, unless it follows one, a colon or a quote.
pub(super) fn tokens(text: &str) -> Vec<String> {
    let text = text.replace(';', ",").replace(['“', '”'], "\"").replace(['‘', '’'], "'");
    let mut tokens = Vec::<String>::new();
    for word in JIEBA.cut(&text, true).into_iter().map(|token| token.word) {
        let is_joined = tokens.last().is_none_or(|last| matches!(&**last, " " | ":" | "'" | "\""));
        if word.is_ascii() && word.len() > 1 && !is_joined {
            tokens.push(" ".into());
        }
        for (character, syllable) in word.chars().zip(syllables(word)) {
            tokens.extend(is_chinese(character).then(|| " ".into()));
            tokens.push(syllable.unwrap_or_else(|| character.into()));
        }
    }
    tokens
}

fn is_chinese(character: char) -> bool {
    ('\u{3100}'..='\u{9fff}').contains(&character)
}

/// Each character's commonest reading, with the changes of tone within a word.
fn syllables(word: &str) -> Vec<Option<String>> {
    let reading = |it: char| Some(it).filter(|&it| is_chinese(it))?.to_pinyin();
    let mut all = Vec::from_iter(
        word.chars().map(|it| Some(reading(it)?.with_tone_num_end().replace('ü', "v"))),
    );
    let tones = Vec::from_iter(
        all.iter().map(|it| it.as_ref().and_then(|it| it.chars().last()?.to_digit(10))),
    );
    for (place, character) in word.chars().enumerate() {
        let tone = match (character, tones[place], tones.get(place + 1)) {
            ('不' | '一', _, Some(Some(4))) => 2,
            ('一', _, Some(_)) => 4,
            (_, Some(3), Some(Some(3))) => 2,
            _ => continue,
        };
        all[place] =
            all[place].take().map(|it| format!("{}{tone}", it.trim_end_matches(char::is_numeric)));
    }
    all
}

#[cfg(test)]
mod tests {
    #[test]
    fn tones_change_within_a_word_and_latin_words_stand_apart() {
        let cases = [
            ("你好", "_ ni2 _ hao3"),
            ("不是，不好", "_ bu2 _ shi4 ， _ bu4 _ hao3"),
            ("一定", "_ yi2 _ ding4"),
            ("绿ok", "_ lv4 _ o k"),
            ("a,bc;“de”", "a , _ b c , \" d e \""),
        ];
        for (text, expected) in cases {
            assert_eq!(super::tokens(text).join("|").replace(' ', "_").replace('|', " "), expected);
        }
    }
}
