//! The panels that a single run's page and the comparison page have in common.

use std::collections::BTreeSet;

use super::{
    digest::{Digest, LoggedCause, MAX_NAMES, Skip, Validation},
    html::{self, ABSENT, EMA, Text},
    run::Run,
};
use crate::{
    log::{METRICS, Topic},
    rank_times::straggler,
};

pub(super) const TRAINING: [Topic; 4] =
    [Topic::Loss, Topic::Term, Topic::LearningRate, Topic::GradNorm];
pub(super) const SPEED: [Topic; 3] = [Topic::Examples, Topic::Audio, Topic::Seconds];
/// In the order of a step, so that a phase has the same colour in every run.
const PHASES: [&str; 8] =
    ["data", "forward", "backward", "communication", "optimizer", "validation", "saving", "other"];

/// Warnings about the parts of the run's log that the page leaves out.
pub(super) fn omissions(run: &Run) -> String {
    let note = |text: String| format!("<p class=\"warning\">{}: {text}</p>", Text(&run.name));
    let damaged = run.tail.damaged_lines;
    let notes = [
        (damaged > 0).then(|| format!("lines of {METRICS} that are not JSON: {damaged}.")),
        run.digest.lacks_curves.then(|| format!("only {MAX_NAMES} curves of each kind are shown.")),
    ];
    notes.into_iter().flatten().map(note).collect()
}

pub(super) fn time(title: &str, digest: &Digest) -> String {
    let total = digest.total_secs();
    let rank = |name: &str| PHASES.iter().position(|phase| *phase == name).unwrap_or(PHASES.len());
    let mut phases = Vec::from_iter(&digest.phase_secs);
    phases.sort_by_key(|(name, _)| rank(name));
    let rows = phases.into_iter().map(|(name, &secs)| {
        let (class, share) = (html::colour(rank(name)), 100.0 * secs / total);
        let per_step = secs / digest.step.max(1) as f64;
        vec![
            Text(name).to_string(),
            format!("<span class=\"bar {class}\"><i style=\"width:{share:.1}%\"></i></span>"),
            format!("{share:.1}%"),
            html::duration(secs),
            format!("{:.1} ms", per_step * 1e3),
        ]
    });
    let table = html::table("numbers", &["Phase", "", "Share", "Total", "Per step"], rows);
    html::panel("", title, &html::duration(total), &table)
}

pub(super) fn ranks(digest: &Digest) -> String {
    const MAX_ROWS: usize = 16;
    let means = digest.ranks.means();
    let rows = digest.ranks.notable(MAX_ROWS).into_iter().map(|(rank, times)| {
        let secs = [times.compute, times.data, times.communication];
        [rank.to_string()]
            .into_iter()
            .chain(secs.map(|secs| format!("{:.1} ms", secs * 1e3)))
            .collect()
    });
    let table = html::table("numbers", &["Rank", "Compute", "Data wait", "Communication"], rows);
    let verdict =
        straggler(&means).map(|(_, text)| format!("<p class=\"warning\">{}.</p>", Text(&text)));
    let note = if means.len() > MAX_ROWS {
        format!("per step; the busiest and the idlest of {}", means.len())
    } else {
        "per step".into()
    };
    html::panel("", "Each rank's time", &note, &(table + &verdict.unwrap_or_default()))
}

pub(super) fn worst(title: &str, digest: &Digest) -> String {
    let Some(latest) = &digest.latest else { return String::new() };
    let metric = latest.criterion.as_deref().unwrap_or("Score");
    let rows = (latest.worst.iter())
        .map(|(name, score)| vec![Text(name).to_string(), html::score(metric, *score)]);
    let table = html::table("numbers", &["Item", &Text(metric).to_string()], rows);
    html::panel("", title, &format!("at step {}", html::count(latest.step)), &table)
}

pub(super) fn skips(title: &str, digest: &Digest) -> String {
    let rows = |skip: &Skip| {
        let row = |cause: &LoggedCause| {
            let mut examples = Vec::from_iter(cause.examples.iter().map(|it| Text(it).to_string()));
            if cause.unlisted_examples > 0 {
                examples.push(format!("and {} more", cause.unlisted_examples));
            }
            let rank = cause.rank.map_or(ABSENT.to_owned(), |rank| rank.to_string());
            [rank, Text(&cause.tensor).to_string(), examples.join("<br>")]
        };
        let unexplained = skip.causes.is_empty().then(|| [ABSENT; 3].map(str::to_owned));
        let rows = skip.causes.iter().map(row).chain(unexplained);
        Vec::from_iter(rows.map(|cells| [&[html::count(skip.step)], &cells[..]].concat()))
    };
    let head = ["Step", "Rank", "First NaN or infinity", "Examples"];
    let table = html::table("faults", &head, digest.skips.iter().flat_map(rows));
    let mut note = format!("{} in total", html::count(digest.skipped));
    if digest.skipped > digest.skips.len() as u64 {
        note += &format!("; the first and the latest are shown, and {METRICS} has all");
    }
    html::panel("wide", title, &note, &table)
}

/// A table of every metric, with a column for each validation. The column titles are markup.
pub(super) fn scores(columns: &[(String, &Validation)]) -> String {
    let title = |(title, scores): &(String, &Validation)| {
        format!("{title}<br><small>step {}</small>", html::count(scores.step))
    };
    let head = Vec::from_iter(["Metric".to_owned()].into_iter().chain(columns.iter().map(title)));
    let names = columns.iter().flat_map(|(_, scores)| scores.metrics.keys());
    let names: BTreeSet<_> = names.map(|name| (name.starts_with(EMA), name)).collect();
    let row = |(_, name): (bool, &String)| {
        let values = columns.iter().map(|(_, scores)| scores.metrics.get(name));
        let cells = values.map(|value| value.map_or(ABSENT.into(), |&it| html::score(name, it)));
        [Text(name).to_string()].into_iter().chain(cells).collect()
    };
    html::table("numbers", &head, names.into_iter().map(row))
}
