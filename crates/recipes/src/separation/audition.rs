//! Previewing a config's augmentations: writing audio before and after them, with the drawn parameters.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use consort_data::{AudioFile, Key, Output, Outputs, Provenance};
use consort_dist::Solo;
use consort_job::{Error, Examples, Result};
use consort_ops::section;
use serde::Serialize;

use super::storage::Storage;
use super::{
    Config,
    augmenter::{Augmenter, DrawLog},
    config::ALL_STEMS,
    dataset::{MIXTURE, Mixtures},
    recipe::complete,
};

section! {
    /// The options of [`augment`].
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct AugmentOptions {
        /// How many randomly augmented examples to write. The default is 4.
        pub count: usize = 4,
        /// An audio file to augment as a whole, instead of examples from `data.train`.
        pub input: Option<PathBuf> = None,
        /// The stem whose effects are applied to `input`; by default, the effects for all stems.
        pub stem: Option<String> = None,
    }
}

/// Effects hold their whole input in memory, so its length is limited.
const MAX_INPUT_SECS: u64 = 600;

/// One example written by [`augment`]. It displays as a few readable lines.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Audition {
    /// The folder with the example's audio and `draws.txt`.
    pub folder: PathBuf,
    /// The files, offsets, effects and parameters that were drawn.
    pub draws: String,
}

impl fmt::Display for Audition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}\n  {}", self.folder.display(), self.draws.replace("; ", "\n  "))
    }
}

/// Writes the first examples that `config` would train on, to `out/N/before` and `out/N/after`.
///
/// With an [`input`](AugmentOptions::input), it writes `out/N/before.wav` and `out/N/after.wav`.
pub fn augment(config: &Config, out: &Path, options: &AugmentOptions) -> Result<Vec<Audition>> {
    let folders = Vec::from_iter((1..=options.count).map(|number| out.join(number.to_string())));
    let rate = config.audio.sample_rate;
    let sources =
        Vec::from_iter(options.input.iter().chain(&config.data.train).chain(&config.data.valid));
    let outputs = Outputs::new(config.runtime.overwrite, sources);
    let provenance = match &options.input {
        Some(input) => Provenance::new("augment").contents([input]),
        None => Provenance::new("augment").places(&config.data.train),
    };
    // Reserves each example's output files: `draws.txt`, then the "before" files, then the "after" files.
    let claim = |paths: &dyn Fn(&Path, &str) -> Vec<PathBuf>| {
        let claim_all = |folder: &PathBuf| {
            let files =
                [vec![folder.join("draws.txt")], paths(folder, "before"), paths(folder, "after")];
            files.concat().iter().map(|path| outputs.claim(path, &provenance)).collect()
        };
        folders.iter().map(claim_all).collect::<Result<Vec<Vec<Output>>, _>>()
    };
    let record = |slot: usize, claims: &[Output], draws: String| {
        claims[0].write_bytes(draws.replace("; ", "\n") + "\n")?;
        Ok(Audition { folder: folders[slot].clone(), draws })
    };
    if let Some(input) = &options.input {
        let claims = claim(&|folder, name| vec![folder.join(format!("{name}.wav"))])?;
        let write = file_writer(config, input, options.stem.as_deref().unwrap_or(ALL_STEMS))?;
        let save = |(slot, claims): (_, &Vec<Output>)| {
            record(slot, claims, write(Key::new(config.trainer.train.seed, 1, slot), &claims[1..])?)
        };
        return claims.iter().enumerate().map(save).collect();
    }

    if config.data.train.is_empty() {
        return Err(Error::Config(
            "there are no songs to draw from; give --data DIR or --input FILE".into(),
        ));
    }
    let mut config = config.clone();
    complete(&mut config)?;
    if !config.data.target_only && !config.data.layout.reads_only_targets() {
        config.stems.target = None;
    }
    let names = config.targets().iter().map(String::as_str).chain([MIXTURE]);
    let claims = claim(&|folder, name| {
        names.clone().map(|stem| folder.join(format!("{name}/{stem}.wav"))).collect()
    })?;
    let mixtures = Mixtures::open(&config, &Solo)?;
    let sampler = mixtures.sampler(config.trainer.train.seed, config.batch.global, 1)?;
    let keys = (1..).flat_map(|step| sampler.plan(step).share(0, 1).concat());
    let save = |((slot, claims), key): ((_, &Vec<Output>), _)| {
        let (plain, varied) = claims[1..].split_at(claims.len() / 2);
        let (before, after) =
            (mixtures.make(key, &Augmenter::default())?, mixtures.make(key, &mixtures.augmenter)?);
        for (mix, outputs) in [(&before.value, plain), (&after.value, varied)] {
            let mixture = mix.mixture().into_owned();
            let mut pairs = outputs.iter().zip(mix.targets.iter().chain([&mixture]));
            pairs.try_for_each(|(output, audio)| output.write_wav(audio.view(), rate))?;
        }
        record(slot, claims, after.origin)
    };
    claims.iter().enumerate().zip(keys).map(save).collect()
}

/// Returns a function that augments `input` with a random key, writes it before and after, and returns the log.
fn file_writer(
    config: &Config,
    input: &Path,
    stem: &str,
) -> Result<impl Fn(Key, &[Output]) -> Result<String>> {
    let (mut config, stem) = (config.clone(), stem.to_owned());
    let known =
        [&config.stems.names[..], &Vec::from_iter(config.augmentations.effects.keys().cloned())]
            .concat();
    if stem != ALL_STEMS && !known.contains(&stem) {
        let near = consort_job::config::nearest(&stem, &known).map_or(ALL_STEMS, String::as_str);
        return Err(Error::Config(format!(
            "the config has no stem `{stem}`; did you mean {near}?"
        )));
    }
    config.augmentations.effects.retain(|name, _| [ALL_STEMS, &stem].contains(&name.as_str()));
    let file = AudioFile::open(input)?;
    if file.frames_at(1) > MAX_INPUT_SECS {
        let input = input.display();
        return Err(Error::Input(format!("{input} is over 10 minutes long; use an excerpt")));
    }
    let before = file.read_all(config.audio.format())?;
    let open = |storage: &_| Augmenter::open(&config, std::slice::from_ref(&stem), storage);
    let augmenter = Storage::with(&config.cache, &Solo, open)?;
    let input = input.display().to_string();
    Ok(move |key: Key, outputs: &[Output]| {
        let (mut log, mut after) = (DrawLog::default(), before.clone());
        log.add(&stem, &input);
        augmenter.add_effects(&stem, key, &mut after, &mut log)?;
        augmenter.set_loudness(&stem, key, &mut after, &mut log)?;
        for (output, audio) in outputs.iter().zip([&before, &after]) {
            output.write_wav(audio.view(), config.audio.sample_rate)?;
        }
        Ok(log.text())
    })
}
