//! The report page of a single run.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    chart::{Curve, chart, heading},
    digest::Digest,
    html::{self, ABSENT, EMA, Text},
    players,
    run::{Run, State},
    sections::{self, SPEED, TRAINING},
};
use crate::log::Topic;

/// Stands for a stem in the curve of the input's score. It sorts last, so that it takes no stem's colour.
const INPUT: &str = "\u{10ffff}";

pub(super) fn of_run(run: &Run) -> String {
    let digest = &run.digest;
    let charts = |topics: &[Topic]| topics.iter().map(|&topic| chart_of(topic, digest)).collect();
    let validation =
        [metric_charts(digest), scores(digest), sections::worst("Worst items", digest)];
    let config = match run.config.as_str() {
        "" => String::new(),
        config => format!("<pre>{}</pre>", Text(config)),
    };
    let sections = [
        overview(run),
        sections::omissions(run),
        html::section("Training", [charts(&TRAINING)]),
        html::section("Validation", validation),
        html::section("Clips", [players::panels("", run, true)]),
        html::section(
            "Speed",
            [
                sections::time("Where the time went", digest),
                sections::ranks(digest),
                charts(&SPEED),
            ],
        ),
        html::section("Skipped steps", [sections::skips("NaN or infinite values", digest)]),
        html::section("Config", [html::panel("wide", "config.toml", "", &config)]),
    ];
    html::document(&run.name, Some(run.state), &sections)
}

fn overview(run: &Run) -> String {
    let digest = &run.digest;
    let tile = |label: &str, value: &str, below: &str| {
        format!(
            "<div><dt>{}</dt><dd>{value}</dd><dd class=\"below\">{below}</dd></div>",
            Text(label)
        )
    };
    let recent = |topic| digest.recent(topic).map_or(ABSENT.to_owned(), html::number);
    let (step, planned, secs) = (digest.step, run.planned_steps(), digest.total_secs());

    let progress = planned.map_or(String::new(), |steps| {
        format!("of {}<progress max=\"{steps}\" value=\"{step}\"></progress>", html::count(steps))
    });
    let best = match digest.best.as_ref().and_then(|best| Some((best.step, best.score()?))) {
        Some((step, (metric, score))) => {
            let input =
                digest.best.as_ref().and_then(|best| best.metrics.get(&format!("input_{metric}")));
            let input = input.map(|&input| format!("; input {}", html::score(metric, input)));
            let when = format!("at step {}{}", html::count(step), input.unwrap_or_default());
            tile(&format!("Best {metric}"), &html::score(metric, score), &when)
        }
        None => tile("Best score", ABSENT, ""),
    };
    let left = match planned.filter(|&steps| run.state == State::Running && steps > step) {
        Some(steps) if step > 0 => {
            format!("about {} left", html::duration(secs * (steps - step) as f64 / step as f64))
        }
        _ => format!("{} examples", html::count(digest.examples as u64)),
    };
    let tiles = [
        tile("Step", &html::count(step), &progress),
        best,
        tile("Loss", &recent(Topic::Loss), "smoothed"),
        tile("Time", &html::duration(secs), &left),
        tile("Throughput", &recent(Topic::Examples), "examples per second"),
        tile("Skipped", &html::count(digest.skipped), "NaN or infinite steps"),
    ];
    format!("<dl class=\"tiles\">{}</dl>\n", tiles.concat())
}

fn chart_of(topic: Topic, digest: &Digest) -> String {
    // A loss with more terms than this gets a chart for each, since their scales differ too much to share one.
    const MAX_SHARED: usize = 4;
    if topic == Topic::Term && digest.curves_of(topic).count() > MAX_SHARED {
        let alone = |(name, series)| {
            chart(topic, &format!("Loss of {name}"), &[Curve::nth(0, "", series)], digest.step)
        };
        return digest.curves_of(topic).map(alone).collect();
    }
    let main = match topic {
        Topic::Seconds => "whole step",
        _ if digest.curves_of(topic).count() > 1 => "overall",
        _ => "",
    };
    let curves = digest.curves_of(topic).enumerate().map(|(index, (name, series))| {
        Curve::nth(index, if name.is_empty() { main } else { name }, series)
    });
    chart(topic, heading(topic).0, &Vec::from_iter(curves), digest.step)
}

/// One chart per metric: `sdr`, `sdr/vocals`, `ema/sdr/vocals` and `input_sdr` share a chart.
fn metric_charts(digest: &Digest) -> String {
    let mut families = BTreeMap::<&str, Vec<(&str, Curve)>>::new();
    for (name, series) in digest.curves_of(Topic::Metric) {
        let raw = name.strip_prefix(EMA).unwrap_or(name);
        let (family, stem) = raw.split_once('/').unwrap_or((raw, ""));
        let curve = Curve { name, series, colour: 0, is_dashed: raw != name };
        match family.strip_prefix("input_") {
            Some(family) if name == raw && stem.is_empty() => {
                families.entry(family).or_default().push((INPUT, curve))
            }
            _ if family.contains("input_") => {}
            _ => families.entry(family).or_default().push((stem, curve)),
        }
    }
    // A stem has one colour in all charts, for both the training weights and the EMA.
    let stems: BTreeSet<&str> = families.values().flatten().map(|(stem, _)| *stem).collect();
    let criterion = digest.latest.as_ref().and_then(|latest| latest.criterion.as_deref());
    let mut families = Vec::from_iter(families);
    families.sort_by_key(|(_, list)| list.iter().all(|(_, curve)| Some(curve.name) != criterion));
    let draw = |(family, mut members): (&str, Vec<(&str, Curve)>)| {
        members.sort_by_key(|(stem, curve)| (curve.is_dashed, *stem));
        let paint =
            |(stem, curve)| Curve { colour: stems.range::<&str, _>(..stem).count(), ..curve };
        chart(Topic::Metric, family, &Vec::from_iter(members.into_iter().map(paint)), digest.step)
    };
    families.into_iter().map(draw).collect()
}

fn scores(digest: &Digest) -> String {
    let columns = [("Best", &digest.best), ("Latest", &digest.latest)];
    let columns = columns.iter().filter_map(|(title, scores)| Some((title, scores.as_ref()?)));
    let columns = columns.map(|(title, scores)| ((*title).to_owned(), scores));
    html::panel("", "Scores", "", &sections::scores(&Vec::from_iter(columns)))
}
