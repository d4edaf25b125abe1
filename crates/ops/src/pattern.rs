//! Choosing parameters by patterns of their names.

/// A pattern that matches no name.
#[derive(Debug, thiserror::Error)]
#[error("`{pattern}` matches no parameter{}", advice(.nearest.as_deref()))]
pub struct UnmatchedPattern {
    pattern: String,
    nearest: Option<String>,
}

fn advice(nearest: Option<&str>) -> String {
    let rule = "a pattern covers a whole name, and * stands for any text";
    nearest.map(|name| format!("; the nearest is `{name}` ({rule})")).unwrap_or_default()
}

/// The `names` that `pattern` covers from end to end. A `*` stands for any text, dots included.
pub fn matching_names<'a>(
    pattern: &str,
    names: impl IntoIterator<Item = &'a str>,
) -> Result<Vec<&'a str>, UnmatchedPattern> {
    let (matched, others): (Vec<_>, Vec<_>) =
        names.into_iter().partition(|name| covers(pattern, name));
    if !matched.is_empty() {
        return Ok(matched);
    }
    // Far longer than names are, and short enough to compare with thousands of them at once.
    let pattern: String = pattern.chars().take(200).collect();
    let as_a_part = format!("*{pattern}*");
    let distance = |name: &&str| (edits(&as_a_part, name), edits(&pattern, name));
    let nearest = others.into_iter().min_by_key(distance).map(str::to_owned);
    Err(UnmatchedPattern { pattern, nearest })
}

fn covers(pattern: &str, name: &str) -> bool {
    let mut pieces = pattern.split('*');
    let rest = pieces.next().and_then(|start| name.strip_prefix(start));
    match pieces.next_back() {
        None => rest == Some(""),
        Some(end) => (rest.and_then(|rest| rest.strip_suffix(end)))
            .and_then(|rest| pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1)))
            .is_some(),
    }
}

/// How many characters must be added, dropped or replaced for `pattern` to cover `name`.
fn edits(pattern: &str, name: &str) -> usize {
    // The cost of covering each start of the name with the pattern so far.
    let mut costs: Vec<usize> = (0..=name.chars().count()).collect();
    for wanted in pattern.chars() {
        let (mut diagonal, cost) = (costs[0], usize::from(wanted != '*'));
        costs[0] += cost;
        for (index, found) in name.chars().enumerate() {
            let replacing = diagonal + usize::from(wanted != found);
            diagonal = costs[index + 1];
            costs[index + 1] = replacing.min(diagonal.min(costs[index]) + cost);
        }
    }
    costs[costs.len() - 1]
}
