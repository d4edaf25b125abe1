//! Speaking texts into audio files, with one load of the model.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use consort_data::{FileType, Outputs, Provenance, hash_file};
use consort_dist::Collective;
use consort_job::{Error, Result};
use ndarray::{Array1, Axis};

use super::{Model, Pace, Vocoder, script::turns, speak::speak_in_parts};
use crate::bulk::{self, Job, digest};

/// What [`speak_files`] says, and where.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Texts {
    /// One text, into the audio file `out`.
    One(String),
    /// Each named text into its own file in the folder `out`; see [`read_list`](super::read_list).
    List(Vec<(PathBuf, String)>),
}

/// Speaks `texts`, starting each in the voice [`MAIN_VOICE`](super::MAIN_VOICE), until a tag such as `[anna]` names another.
///
/// The ranks of `world` share the files, and `on_written` is called for each. A file that is there already, from the
/// same text, model and settings, is skipped. Without a `file_type`, a list is WAV and one file follows its extension.
pub fn speak_files(
    (model, vocoder): (&Model, &Vocoder),
    (texts, voices): (Texts, &BTreeMap<String, Pace>),
    (out, file_type): (&Path, Option<FileType>),
    world: &dyn Collective,
    on_written: impl FnMut(&Path),
) -> Result<()> {
    let (texts, file_type) = match texts {
        Texts::One(text) => (vec![(out.to_owned(), text)], bulk::file_type_of(out, file_type)?),
        Texts::List(texts) => {
            let file_type = file_type.unwrap_or_default();
            let in_folder = |(name, text): (PathBuf, _)| {
                (out.join(name).with_added_extension(file_type.extension()), text)
            };
            (texts.into_iter().map(in_folder).collect(), file_type)
        }
    };
    file_type.check(1).map_err(Error::Input)?;
    let (mut recordings, mut paces) = (Vec::new(), Vec::new());
    for (name, pace) in voices {
        paces.push(match pace {
            Pace::Like(reference) => {
                recordings.push(&reference.path);
                format!("{name} {:?}", reference.text)
            }
            Pace::Seconds(secs) => format!("{name} {secs}"),
        });
    }
    let config = &model.config;
    let weights = [digest(model.network().parameters())?, vocoder.digest()?];
    let settings = serde_json::json!([
        env!("CARGO_PKG_VERSION"),
        weights,
        config.model,
        config.audio,
        config.text,
        config.synthesis,
        config.trainer.train.precision,
        paces
    ]);
    let (settings, outputs) =
        (format!("{settings} {file_type:?}"), Outputs::new(config.runtime.overwrite, &recordings));
    // The references are hashed once, and not for each text. `Reference::open_all` has read them.
    let hashes = Vec::from_iter(recordings.iter().map(|path| hash_file(path).ok()));
    let spoken = Provenance::new("speak").text(&format!("{hashes:?}")).settings(&settings);
    let claim = |(path, text): &(PathBuf, String)| {
        turns(text, voices).map_err(|error| {
            if texts.len() > 1 {
                Error::Input(format!("{}: {error}", path.display()))
            } else {
                error
            }
        })?;
        let provenance = spoken.clone().text(text);
        Ok(Job { output: outputs.claim(path, &provenance)?, cost: text.len() as u64 })
    };
    let (jobs, precision) =
        (texts.iter().map(claim).collect::<Result<Vec<_>>>()?, model.precision());
    let speak = |index: usize, progress: &mut dyn FnMut(f64) -> Result<()>| {
        let mut writer = jobs[index].output.audio(file_type, model.format(), None)?;
        for (pace, text) in turns(&texts[index].1, voices)? {
            speak_in_parts((model, vocoder, &precision), text, pace, &mut |part| {
                progress(0.0)?;
                Ok(writer.write(Array1::from(part).insert_axis(Axis(0)).view())?)
            })?;
        }
        Ok(writer.finish()?)
    };
    bulk::run(("speaking", "texts"), &jobs, world, speak, on_written)?.verdict()
}
