//! The `reverb` section, which makes the examples of the layout `dry_stems`.

use std::path::PathBuf;

use consort_augment::AmbienceOptions;
use serde::{Deserialize, Serialize};

use super::check::{Fault, within};

/// The `reverb` section, under MSST's keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ReverbConfig {
    /// The dry stems to read. Unset, `all`, `auto` or `*` stands for every file of a song.
    pub source_instruments: Option<Vec<String>>,
    /// The files that are then left out.
    pub exclude_instruments: Vec<String>,
    /// Whether each dry stem gets a random gain.
    pub stem_loudness: bool,
    /// That gain, at least.
    pub stem_loudness_min: f32,
    /// The same, at most.
    pub stem_loudness_max: f32,
    /// The probability that an example may get any reverb.
    pub apply_probability: f64,
    /// The probability that it then gets none.
    pub none_probability: f64,
    /// The probability that all its stems then get some.
    pub all_probability: f64,
    /// How many stems get some otherwise, at least.
    pub min_reverb_stems: usize,
    /// The same, at most.
    pub max_reverb_stems: usize,
    /// A stem whose name contains one of these may then be added.
    pub preferred_reverb_stems: Vec<String>,
    /// The probability that it is.
    pub preferred_reverb_probability: f64,
    /// The chances of the kinds of room.
    pub method_weights: ReverbMethods,
    /// Files or folders of recorded room responses.
    pub ir_paths: Vec<PathBuf>,
    /// A response's ends are cut off where they are this far below its peak.
    pub ir_trim_db: f32,
    /// The most of a response that is then used.
    pub ir_max_seconds: f32,
    /// The length of a synthetic response, at least.
    pub algorithmic_min_seconds: f32,
    /// The same, at most.
    pub algorithmic_max_seconds: f32,
    /// Its number of distinct echoes, at least.
    pub algorithmic_min_taps: u32,
    /// The same, at most.
    pub algorithmic_max_taps: u32,
    /// The silence at its start, at least.
    pub algorithmic_pre_delay_ms_min: f32,
    /// The same, at most.
    pub algorithmic_pre_delay_ms_max: f32,
    /// Whether the reverberation is brought to its stem's level before the two are mixed.
    pub match_wet_rms: bool,
    /// The gain of the reverberation, at least.
    pub wet_level_min: f32,
    /// The same, at most.
    pub wet_level_max: f32,
    /// The gain of the stem beside it, at least.
    pub dry_level_min: f32,
    /// The same, at most.
    pub dry_level_max: f32,
    /// An example with a higher peak is scaled down to this; 0 for no limit.
    pub max_peak: f32,
}

/// The relative chances of the kinds of room. With none above 0, they are 0.75, 0.25 and 0.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ReverbMethods {
    /// A recorded response, if there are any.
    pub ir: f64,
    /// A synthetic response.
    pub algorithmic: f64,
    /// Freeverb.
    pub pedalboard: f64,
}

impl Default for ReverbConfig {
    fn default() -> Self {
        Self {
            source_instruments: None,
            exclude_instruments: ["mixture", "reverb", "orig"].map(String::from).into(),
            stem_loudness: true,
            stem_loudness_min: 0.7,
            stem_loudness_max: 1.25,
            apply_probability: 1.0,
            none_probability: 0.05,
            all_probability: 0.2,
            min_reverb_stems: 1,
            max_reverb_stems: 3,
            preferred_reverb_stems: Vec::new(),
            preferred_reverb_probability: 1.0,
            method_weights: ReverbMethods::default(),
            ir_paths: Vec::new(),
            ir_trim_db: 55.0,
            ir_max_seconds: 3.0,
            algorithmic_min_seconds: 0.25,
            algorithmic_max_seconds: 2.5,
            algorithmic_min_taps: 24,
            algorithmic_max_taps: 96,
            algorithmic_pre_delay_ms_min: 0.0,
            algorithmic_pre_delay_ms_max: 80.0,
            match_wet_rms: true,
            wet_level_min: 0.15,
            wet_level_max: 0.85,
            dry_level_min: 0.65,
            dry_level_max: 1.0,
            max_peak: 0.98,
        }
    }
}

impl ReverbConfig {
    /// The names of the dry stems; none, if they are all of a song's files.
    pub(crate) fn sources(&self) -> &[String] {
        match self.source_instruments.as_deref().unwrap_or_default() {
            [only] if ["all", "auto", "*"].contains(&&*only.to_lowercase()) => &[],
            names => names,
        }
    }

    pub(crate) fn options(&self) -> AmbienceOptions {
        let (mut options, methods) = (AmbienceOptions::default(), &self.method_weights);
        if *methods != ReverbMethods::default() {
            options.weights = [methods.ir, methods.algorithmic, methods.pedalboard];
        }
        options.wet_level = self.wet_level_min..=self.wet_level_max;
        options.dry_level = self.dry_level_min..=self.dry_level_max;
        options.matches_level = self.match_wet_rms;
        (options.trim_db, options.max_recorded_secs) = (self.ir_trim_db, self.ir_max_seconds);
        options.synthetic_secs = self.algorithmic_min_seconds..=self.algorithmic_max_seconds;
        options.synthetic_echoes =
            self.algorithmic_min_taps as f32..=self.algorithmic_max_taps as f32;
        options.pre_delay_ms =
            self.algorithmic_pre_delay_ms_min..=self.algorithmic_pre_delay_ms_max;
        options
    }

    pub(super) fn check(&self) -> Result<(), Fault> {
        let options = self.options();
        let ranges = [
            ("stem_loudness_*", self.stem_loudness_min..=self.stem_loudness_max, 1000.0),
            ("*_reverb_stems", self.min_reverb_stems as f32..=self.max_reverb_stems as f32, 1e6),
            ("wet_level_*", options.wet_level, 100.0),
            ("dry_level_*", options.dry_level, 100.0),
            ("algorithmic_*_seconds", options.synthetic_secs, 60.0),
            ("algorithmic_*_taps", options.synthetic_echoes, 1e5),
            ("algorithmic_pre_delay_ms_*", options.pre_delay_ms, 6e4),
        ];
        for (pattern, range, limit) in ranges {
            let key = |bound| format!("reverb.{}", pattern.replace('*', bound));
            within(&key("max"), *range.end(), 0.0..=limit)?;
            within(&key("min"), *range.start(), 0.0..=*range.end())?;
        }
        let values = [
            ("apply_probability", self.apply_probability, 1.0),
            ("none_probability", self.none_probability, 1.0),
            ("all_probability", self.all_probability, 1.0),
            ("preferred_reverb_probability", self.preferred_reverb_probability, 1.0),
            ("method_weights.ir", self.method_weights.ir, 1e9),
            ("method_weights.algorithmic", self.method_weights.algorithmic, 1e9),
            ("method_weights.pedalboard", self.method_weights.pedalboard, 1e9),
            ("ir_trim_db", self.ir_trim_db.into(), 1000.0),
            ("ir_max_seconds", self.ir_max_seconds.into(), 1000.0),
            ("max_peak", self.max_peak.into(), 1000.0),
        ];
        (values.into_iter())
            .try_for_each(|(key, value, most)| within(&format!("reverb.{key}"), value, 0.0..=most))
    }
}
