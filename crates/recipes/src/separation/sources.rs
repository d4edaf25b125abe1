//! What a config leaves open about its data: the layout, the stems' names, and the songs to hold out.

use std::path::PathBuf;

use consort_data::{Layout, StemMap};
use consort_job::{Error, Result, config::nearest};

use super::{Config, dataset::MIXTURE};

/// The default `validation.share` of clean clips, and about the most clips that it holds out.
const CLIPS_SHARE: f64 = 0.05;
const MAX_HELD_OUT_CLIPS: f64 = 100.0;

/// Fills in `data.layout`, `stems.names` and `validation.share` from the data.
pub(super) fn complete(config: &mut Config) -> Result<()> {
    config.data.layout = layout_of(config)?;
    if config.stems.names.is_empty() {
        config.stems.names = names_of(config)?;
    }
    let (data, share) = (&config.data, &mut config.trainer.validation.share);
    if data.layout == Layout::Clips && data.valid.is_empty() && share.is_none() {
        let clips = data
            .train
            .iter()
            .map(|source| data.layout.count_songs(source))
            .sum::<Result<usize, _>>()?;
        *share = (clips > 1).then(|| CLIPS_SHARE.min(MAX_HELD_OUT_CLIPS / clips as f64));
    }
    if data.layout == Layout::DryStems && config.held_out() > 0.0 {
        let problem = "validation.share does not work with dataset type 8, whose songs have no reverberant mixture; give --valid";
        return Err(Error::Config(problem.into()));
    }
    Ok(())
}

fn layout_of(Config { data, degrade, stems, .. }: &Config) -> Result<Layout> {
    let refuse = |problem: &str| Err(Error::Config(problem.into()));
    match (data.layout, degrade.is_used()) {
        (Layout::Songs | Layout::Clips, true)
            if degrade.keep_room && degrade.noise.is_empty() && degrade.codec.is_none() =>
        {
            refuse(
                "with degrade.keep_room and no --noise, the input would equal the target; add --noise",
            )
        }
        (Layout::Songs | Layout::Clips, true) => Ok(Layout::Clips),
        (_, true) => refuse(
            "--noise, --rooms and --codec need clean clips as --data; leave out the dataset type",
        ),
        (Layout::Clips, false) => refuse(
            "clean clips need something to remove; add --noise DIR, --rooms DIR or --codec mp3",
        ),
        (Layout::Songs, false) => {
            let found = data
                .train
                .iter()
                .map(|source| Layout::of_source(source, &stems.names))
                .collect::<Result<Vec<_>, _>>()?;
            Ok(match found[..] {
                [first, ..] if found.iter().all(|layout| *layout == first) => first,
                _ if found.contains(&Layout::Paired) => Layout::Paired,
                _ => Layout::Songs,
            })
        }
        (chosen, false) => Ok(chosen),
    }
}

/// The stems that `stems.map`, `stems.target` and `stems.rest` name, or else those of the data.
fn names_of(config: &Config) -> Result<Vec<String>> {
    let Config { data, stems, .. } = config;
    let mapped = Vec::from_iter(config.mapped_stems());
    let is_single = matches!(data.layout, Layout::DryStems | Layout::Clips);
    if mapped.is_empty() && stems.rest.is_none() && !(is_single && stems.target.is_some()) {
        return match data.layout {
            Layout::DryStems => Ok(vec!["dry".into()]),
            layout => {
                let found = config.stem_map()?.find_stems(layout, &data.sources());
                found.map_err(|error| with_proposal(error, config))
            }
        };
    }
    let mut names = Vec::<String>::new();
    for name in mapped.into_iter().chain(&stems.target).chain(&stems.rest) {
        names.extend((!names.contains(name)).then(|| name.clone()));
    }
    let has_input = is_single
        || matches!(data.layout, Layout::Paired | Layout::WithMixture | Layout::ClassBalanced);
    if names.len() < 2 && !has_input {
        return Err(Error::Config(format!(
            "the only stem would be `{}`; name the others in stems.map, stems.rest or stems.names",
            names[0]
        )));
    }
    Ok(names)
}

/// A stem map to try, if the config has none and the songs name their files differently.
pub(super) fn proposal(config: &Config) -> Option<String> {
    let Config { data, stems, .. } = config;
    let has_named_files = matches!(
        data.layout,
        Layout::Songs | Layout::Aligned | Layout::Passes | Layout::WithMixture
    );
    let is_wanted = has_named_files && stems.map.is_empty() && stems.rest.is_none();
    let map = is_wanted.then(|| StemMap::propose(&data.sources(), &stems.names))??;
    Some(format!(
        "The songs name their files differently. This map may fit them; check it, save it as \
         stems.toml, and add that file to the command:\n\n{}",
        map.trim_end()
    ))
}

pub(super) fn with_proposal(error: consort_data::Error, config: &Config) -> Error {
    match error.is_bad_input().then(|| proposal(config)).flatten() {
        Some(proposal) => Error::Input(format!("{error}\n{proposal}")),
        None => error.into(),
    }
}

impl Config {
    fn mapped_stems(&self) -> impl Iterator<Item = &String> {
        self.stems.map.keys().filter(|key| ![MIXTURE, "ignore"].contains(&key.as_str()))
    }

    /// `stems.map` and `stems.rest`, with an entry for every stem. Fails if they name an unknown stem.
    pub(super) fn stem_map(&self) -> Result<StemMap> {
        let (stems, mut map) = (&self.stems, StemMap::default());
        let mapped = self.mapped_stems().map(|stem| ("stems.map", stem));
        let mut named = mapped.chain(stems.rest.iter().map(|stem| ("stems.rest", stem)));
        if let Some((key, stem)) = named.find(|(_, stem)| !stems.names.contains(stem)) {
            let (known, near) =
                (stems.names.join(", "), nearest(stem, &stems.names).map_or("", String::as_str));
            return Err(Error::Config(format!(
                "{key} names `{stem}`, but the stems are {known}; did you mean {near}? Otherwise set stems.names"
            )));
        }
        map.patterns = stems.names.iter().map(|stem| (stem.clone(), Vec::new())).collect();
        map.patterns.extend(stems.map.clone());
        map.rest.clone_from(&stems.rest);
        Ok(map)
    }

    /// The share of the training songs that is held out. It is 0 if there are validation folders.
    pub(super) fn held_out(&self) -> f64 {
        self.trainer.validation.share.filter(|_| self.data.valid.is_empty()).unwrap_or(0.0)
    }

    /// Fails if this config would hold out songs that a run has trained on, given its `share` and `valid` folders.
    pub(super) fn check_held_out(
        &self,
        share: Option<f64>,
        valid: Option<Vec<PathBuf>>,
    ) -> Result<()> {
        let earlier = share.filter(|_| valid.unwrap_or_default().is_empty()).unwrap_or(0.0);
        if self.held_out() <= earlier {
            return Ok(());
        }
        Err(Error::Config(format!(
            "validation.share is {}, but the run held out {earlier}, so it has trained on songs that \
             it would be scored on; give --valid",
            self.held_out()
        )))
    }
}
