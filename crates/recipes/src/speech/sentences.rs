//! Cutting a long text into pieces that a model can speak at once.

/// `text` in pieces of at most `max_bytes`, with its white space made single spaces. They end after
/// punctuation if they can, and otherwise between words.
pub(super) fn pieces(text: &str, max_bytes: usize) -> Vec<String> {
    let (text, mut pieces) = (Vec::from_iter(text.split_whitespace()).join(" "), Vec::new());
    let mut rest = text.as_str();
    while let Some(first) = rest.chars().next() {
        let most = rest.floor_char_boundary(max_bytes).max(first.len_utf8());
        let ends = || rest[..most].char_indices().map(|(at, it)| (at + it.len_utf8(), it)).rev();
        let is_before_space = |end: usize| rest[end..].starts_with(' ');
        let after_mark = ends().find(|&(end, it)| {
            "；：，。！？".contains(it) || ";:,.!?".contains(it) && is_before_space(end)
        });
        let end = match most == rest.len() {
            true => most,
            false => after_mark
                .or_else(|| ends().find(|it| is_before_space(it.0)))
                .map_or(most, |it| it.0),
        };
        pieces.push(rest[..end].trim_end().to_owned());
        rest = rest[end..].trim_start();
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::pieces;

    #[test]
    fn pieces_end_after_marks_then_between_words_and_lose_nothing() {
        assert_eq!(pieces(" One,\ntwo. Pi is 3.14 or so ", 18), ["One, two.", "Pi is 3.14 or so"]);
        assert_eq!(pieces("one two three", 8), ["one two", "three"]);
        assert_eq!(pieces("你好，世界。", 14), ["你好，", "世界。"]);
        assert!(pieces(" \n", 9).is_empty());
        let text = "Größere Wörter, 世界。abcdefghij k.";
        for most in 0..50 {
            let all = pieces(text, most);
            assert_eq!(all.concat().replace(' ', ""), text.replace(' ', ""));
            assert!(all.iter().all(|it| !it.is_empty() && it.len() <= most.max(3)), "{all:?}");
        }
    }
}
