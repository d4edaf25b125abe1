//! Speech editing: speaking parts of a recording anew, to fit another text.

use std::{path::Path, str::FromStr};

use candle_core::{DType, Device, Tensor};
use consort_data::{AudioFile, FileType, Key, Outputs, Provenance};
use consort_job::{Error, Result};
use consort_models::Utterance;
use ndarray::{Array1, Axis};

use super::{
    Model, Vocoder,
    model::noise,
    sentences,
    speak::{amplified_mel, check_letters, decode},
};
use crate::bulk::file_type_of;

/// The released models were trained on clips of up to this length.
const MAX_SECS: f64 = 30.0;

/// A span of a recording to speak anew. It parses from `START-END`, or from `START-END=LENGTH`, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Replacement {
    /// Where the span starts.
    pub start_secs: f64,
    /// Where it ends.
    pub end_secs: f64,
    /// How long the new speech lasts.
    pub new_secs: f64,
}

impl FromStr for Replacement {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let secs = |text: &str| {
            text.trim().parse::<f64>().ok().filter(|secs| (0.0..=MAX_SECS).contains(secs))
        };
        let parse = || {
            let (span, length) =
                text.split_once('=').map_or((text, None), |(span, length)| (span, Some(length)));
            let (start, end) = span.split_once('-')?;
            let (start_secs, end_secs) = (secs(start)?, secs(end)?);
            let new_secs = length.map_or(Some(end_secs - start_secs), secs)?;
            (start_secs <= end_secs).then_some(Self { start_secs, end_secs, new_secs })
        };
        parse()
            .ok_or("write START-END or START-END=LENGTH in seconds up to 30, such as 1.4-2.4=1.2")
    }
}

/// Writes the recording `audio` to `out`, with the `replacements` spoken so that the whole says `text`.
///
/// As upstream does, it passes all of the recording through the vocoder.
pub fn edit(
    (model, vocoder): (&Model, &Vocoder),
    (audio, text): (&Path, &str),
    replacements: &[Replacement],
    (out, file_type): (&Path, Option<FileType>),
) -> Result<()> {
    let (config, file, file_type) =
        (&model.config, AudioFile::open(audio)?, file_type_of(out, file_type)?);
    let provenance = Provenance::new("edit").text(text).contents([audio]);
    let output = Outputs::new(config.runtime.overwrite, [audio]).claim(out, &provenance)?;
    let (rate, bands) = (config.audio.sample_rate, config.audio.n_mels);
    let (samples, refuse) = (file.frames_at(rate) as usize, |problem: String| {
        Err(Error::Input(format!("{} {problem}", audio.display())))
    });
    let secs = samples as f64 / f64::from(rate);
    let growth: f64 =
        replacements.iter().map(|part| part.new_secs - (part.end_secs - part.start_secs)).sum();
    if secs + growth.max(0.0) > MAX_SECS || samples <= config.audio.n_fft {
        return refuse(format!(
            "lasts {secs:.2} s, but a recording to edit, and the result, must last from 0.1 to {MAX_SECS} s; cut out the sentence"
        ));
    }
    let text = sentences::pieces(text, usize::MAX).concat();
    check_letters(model, "", std::slice::from_ref(&text))?;
    let (mel, gain) = amplified_mel(model, &Vec::from_iter(file.read_all(model.format())?))?;

    // Each frame of the result is one of the recording's, or is new.
    let (mut parts, mut sources, mut done) = (replacements.to_vec(), Vec::new(), 0);
    parts.sort_by(|a, b| a.start_secs.total_cmp(&b.start_secs));
    let frames_in = |secs: f64| {
        (secs * f64::from(rate) / config.audio.hop_length as f64).round_ties_even() as usize
    };
    for Replacement { start_secs, end_secs, new_secs } in parts {
        if frames_in(start_secs) < done || frames_in(end_secs) > mel.dim(0)? {
            return refuse(format!(
                "lasts {secs:.2} s, and the span {start_secs}-{end_secs} lies past its end or overlaps another"
            ));
        }
        sources
            .extend((done..frames_in(start_secs)).map(Some).chain(vec![None; frames_in(new_secs)]));
        done = frames_in(end_secs);
    }
    sources.extend((done..mel.dim(0)?).map(Some));
    let pick = |new: &Tensor, new_row: fn(usize) -> usize| {
        let known = mel.dim(0)?;
        let rows = sources
            .iter()
            .enumerate()
            .map(|(frame, source)| source.unwrap_or(known + new_row(frame)) as u32);
        Tensor::cat(&[&mel, new], 0)?.index_select(&Tensor::from_iter(rows, &Device::Cpu)?, 0)
    };

    let tokens = model.vocabulary().ids(&config.text.tokenizer.tokens(&text));
    let noise = noise(
        Key::new(config.synthesis.seed, 0, 0).value(),
        sources.len().max(tokens.len()) + 1,
        bands,
    )?;
    let utterance = Utterance::new(
        pick(&Tensor::zeros((1, bands), DType::F32, &Device::Cpu)?, |_| 0)?,
        tokens,
        noise,
    );
    let generated = model
        .precision()
        .scope(|| model.network().fill_in(&[utterance], &config.synthesis.solver()))?;
    let edited = decode(vocoder, &pick(&generated[0].to_device(&Device::Cpu)?, |frame| frame)?)?;
    let mut writer = output.audio(file_type, model.format(), None)?;
    writer.write((Array1::from(edited) / gain).insert_axis(Axis(0)).view())?;
    Ok(writer.finish()?)
}
