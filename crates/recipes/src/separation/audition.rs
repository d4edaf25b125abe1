//! Hearing a config's augmentations: audio before and after them, with what was drawn.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use consort_data::{AudioFile, Key, Layout, write_wav};
use consort_dist::Solo;
use serde::Serialize;

use super::{
    Config,
    augmenter::{Augmenter, Story},
    config::ALL_STEMS,
    dataset::Mixtures,
    files::{create_folder, is_inside},
    preparation::complete,
};
use crate::{Error, Result, storage::Storage};

/// The choices of [`augment`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AugmentOptions {
    /// How many draws to write. The default is 4.
    pub count: usize,
    /// An audio file to change whole, in place of the examples of `data.train`.
    pub input: Option<PathBuf>,
    /// The stem whose effects `input` gets; by default, those for all stems.
    pub stem: Option<String>,
}

impl Default for AugmentOptions {
    fn default() -> Self {
        Self { count: 4, input: None, stem: None }
    }
}

/// One draw that [`augment`] has written. It displays as a few lines for a person to read.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Audition {
    /// The folder of its audio, and of `draws.txt`.
    pub folder: PathBuf,
    /// The files, offsets, effects and parameters.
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
    let folders = (1..=options.count).map(|number| out.join(number.to_string()));
    let record = |folder: PathBuf, draws: String| {
        let path = folder.join("draws.txt");
        fs::write(&path, draws.replace("; ", "\n") + "\n")
            .map_err(|error| Error::Failed(format!("cannot write {}: {error}", path.display())))?;
        Ok(Audition { folder, draws })
    };
    if let Some(input) = &options.input {
        if folders.clone().any(|folder| is_inside(input, &folder)) {
            let problem = format!("the input {} could be overwritten", input.display());
            return Err(Error::Input(format!("{problem}; choose another --out")));
        }
        let write = file_writer(config, input, options.stem.as_deref().unwrap_or(ALL_STEMS))?;
        let each = |(slot, folder): (_, PathBuf)| {
            write(Key::new(config.trainer.train.seed, 1, slot), &folder)
                .and_then(|draws| record(folder, draws))
        };
        return folders.enumerate().map(each).collect();
    }

    let mut config = complete(config, None, 1)?;
    if !config.data.target_only && config.data.layout != Layout::DryStems {
        config.stems.target = None;
    }
    let mixtures = Mixtures::open(&config, &Solo)?;
    let sampler = mixtures.sampler(&config)?;
    let keys = (1..).flat_map(|step| sampler.plan(step).share(0, 1).concat());
    let each = |(key, folder): (_, PathBuf)| {
        mixtures.make(key, &Augmenter::default())?.write(&folder.join("before"), &config)?;
        let after = mixtures.make(key, &mixtures.augmenter)?;
        after.write(&folder.join("after"), &config)?;
        record(folder, after.origin)
    };
    folders.zip(keys).map(|(folder, key)| each((key, folder))).collect()
}

/// A function that writes `input` before and after a key's draw, and describes that.
fn file_writer(
    config: &Config,
    input: &Path,
    stem: &str,
) -> Result<impl Fn(Key, &Path) -> Result<String>> {
    let (mut config, stem) = (config.clone(), stem.to_owned());
    let known =
        [&config.stems.names[..], &Vec::from_iter(config.augmentations.effects.keys().cloned())]
            .concat();
    if stem != ALL_STEMS && !known.contains(&stem) {
        let near = crate::config::nearest(&stem, &known).map_or(ALL_STEMS, String::as_str);
        return Err(Error::Config(format!(
            "the config has no stem `{stem}`; did you mean {near}?"
        )));
    }
    config.augmentations.effects.retain(|name, _| [ALL_STEMS, &stem].contains(&name.as_str()));
    let before = AudioFile::open(input)?.read_all(config.audio.format())?;
    let open = |storage: &_| Augmenter::open(&config, std::slice::from_ref(&stem), storage);
    let augmenter = Storage::with(&config.cache, &Solo, open)?;
    let input = input.display().to_string();
    Ok(move |key: Key, folder: &Path| {
        let (mut story, mut after) = (Story::start(), before.clone());
        story.tell(&stem, &input);
        augmenter.add_effects(&stem, key, &mut after, &mut story)?;
        augmenter.set_loudness(&stem, key, &mut after, &mut story)?;
        create_folder(folder)?;
        for (name, audio) in [("before.wav", &before), ("after.wav", &after)] {
            write_wav(folder.join(name), audio.view(), config.audio.sample_rate)?;
        }
        Ok(story.text())
    })
}
