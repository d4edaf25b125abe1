//! Running a trained encoder on recordings, and writing the features to files.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Seek, Write},
    path::{Path, PathBuf},
};

use consort_data::{IndexedFile, Output, Outputs, Provenance};
use consort_dist::Collective;
use consort_job::{Error, Result};
use consort_ops::section;

use super::{Model, sources::FORMAT};
use crate::{
    bulk::{self, Job},
    inputs::{recordings, resolved},
};

/// The file format for `f32` features `[frames, features]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FeatureFormat {
    /// NumPy's `.npy`.
    Npy,
    /// `.safetensors`, under the name `features`.
    Safetensors,
}

section! {
    /// The options of [`embed`].
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct EmbedOptions {
        /// The file format; by default, `.npy`.
        pub format: FeatureFormat = FeatureFormat::Npy,
        /// The files that the model was read from, which not even `runtime.overwrite` may replace.
        pub model_files: Vec<PathBuf> = Vec::new(),
    }
}

/// Writes one feature file per recording below `out`, mirroring the layout of each input folder. The ranks of
/// `world` share the work, and `on_written` is called for each file.
///
/// A file that is there already, from the same recording and model, is skipped. An unreadable recording logs a
/// warning at once, and causes an error after the others are done.
pub fn embed(
    model: &Model,
    inputs: &[PathBuf],
    out: &Path,
    &EmbedOptions { format, ref model_files }: &EmbedOptions,
    world: &dyn Collective,
    on_written: impl FnMut(&Path),
) -> Result<()> {
    world.announce(0, "opening the recordings");
    let outputs = Outputs::new(model.config.runtime.overwrite, model_files);
    let weights = bulk::digest(model.network().parameters())?;
    let settings = serde_json::json!([env!("CARGO_PKG_VERSION"), weights, model.config.model]);
    let claim = |(path, file): (PathBuf, IndexedFile)| {
        let provenance =
            Provenance::new("embed").contents([file.path()]).settings(&settings.to_string());
        let (output, cost) =
            (outputs.claim(path, &provenance)?, file.frames_at(FORMAT.sample_rate));
        Ok((Job { output, cost }, file))
    };
    let (jobs, files): (Vec<_>, Vec<_>) =
        plan(inputs, out, format)?.into_iter().map(claim).collect::<Result<_>>()?;
    let embed = |index: usize, progress: &mut dyn FnMut(f64) -> Result<()>| {
        let output = &jobs[index].output;
        output.write(|draft| write(model, &files[index], (output, draft), format, progress))
    };
    bulk::run(("embedding", "recordings"), &jobs, world, embed, on_written)?.verdict()
}

fn plan(
    inputs: &[PathBuf],
    out: &Path,
    format: FeatureFormat,
) -> Result<BTreeMap<PathBuf, IndexedFile>> {
    let (mut jobs, extension) =
        (BTreeMap::new(), if format == FeatureFormat::Npy { "npy" } else { "safetensors" });
    for input in inputs {
        let folder = if input.is_dir() {
            input.canonicalize().unwrap_or_default()
        } else {
            resolved(input).with_file_name("")
        };
        for file in recordings(std::slice::from_ref(input))? {
            let name = file.path().file_name().unwrap_or_default();
            let within = file.path().strip_prefix(&folder).unwrap_or(name.as_ref());
            let (path, this) = (out.join(within).with_extension(extension), file.path().to_owned());
            if let Some(other) = jobs.insert(path.clone(), file).filter(|it| it.path() != this) {
                let [this, other, path] = [&this, other.path(), &path].map(Path::display);
                return Err(Error::Input(format!(
                    "{other} and {this} would both become {path}; rename one, or embed them separately"
                )));
            }
        }
    }
    Ok(jobs)
}

/// Writes one recording's features. The header is rewritten last, when the number of frames is known.
fn write(
    model: &Model,
    recording: &IndexedFile,
    (output, draft): (&Output, &Path),
    format: FeatureFormat,
    progress: &mut dyn FnMut(f64) -> Result<()>,
) -> Result<()> {
    let failed = |cause| Error::from(output.failed(cause));
    let (mut file, mut shape) = (File::create(draft).map_err(failed)?, [0, 0]);
    file.write_all(&header(format, shape)).map_err(failed)?;
    let read = |samples: std::ops::Range<usize>| {
        progress(samples.start as f64 / recording.frames_at(FORMAT.sample_rate) as f64)?;
        Ok(recording.read_mono(FORMAT.sample_rate, samples.start as u64, samples.len())?)
    };
    model.embed_in_parts(recording.frames_at(FORMAT.sample_rate) as usize, read, |part| {
        shape = [shape[0] + part.dim(0)?, part.dim(1)?];
        let numbers = part.flatten_all()?.to_vec1::<f32>()?;
        if !numbers.iter().all(|number| number.is_finite()) {
            let path = recording.path().display();
            return Err(Error::Failed(format!("the features of {path} are not finite")));
        }
        file.write_all(&Vec::from_iter(numbers.into_iter().flat_map(f32::to_le_bytes)))
            .map_err(failed)
    })?;
    file.rewind().and_then(|()| file.write_all(&header(format, shape))).map_err(failed)
}

/// The header is 128 bytes for any shape, since both formats allow padding with spaces.
fn header(format: FeatureFormat, [frames, features]: [usize; 2]) -> Vec<u8> {
    if format == FeatureFormat::Npy {
        let text = format!(
            "{{'descr': '<f4', 'fortran_order': False, 'shape': ({frames}, {features}), }}"
        );
        return [
            &b"\x93NUMPY\x01\x00"[..],
            &118u16.to_le_bytes(),
            format!("{text:117}\n").as_bytes(),
        ]
        .concat();
    }
    let tensor = serde_json::json!({"dtype": "F32", "shape": [frames, features], "data_offsets": [0, 4 * frames * features]});
    let text = serde_json::json!({"features": tensor}).to_string();
    [&120u64.to_le_bytes()[..], format!("{text:120}").as_bytes()].concat()
}
