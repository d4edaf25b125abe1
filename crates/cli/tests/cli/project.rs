//! A temporary project folder with a config and songs, and helpers that run `consort` in it.

use std::{
    collections::BTreeMap,
    fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::PathBuf,
    process::Command,
};

use hound::{SampleFormat, WavSpec, WavWriter};
use tempfile::TempDir;

pub(crate) const TRAIN: &str =
    "train tiny.yaml --model mdx23c --data train --valid valid --out run";

const CONFIG: &str = "
audio: {sample_rate: 8000, chunk_size: 992, n_fft: 128, hop_length: 32, dim_f: 64, dim_t: 32}
model: {num_subbands: 2, num_scales: 1, num_blocks_per_scale: 1, num_channels: 8, growth: 8}
training: {instruments: [low, high], batch_size: 2, num_epochs: 2, num_steps: 3, lr: 1e-2}
";

pub(crate) struct Project(TempDir);

/// A run's log without its times, and a hash of each tensor file of its last checkpoint.
#[derive(Debug, PartialEq)]
pub(crate) struct Trained {
    pub(crate) log: Vec<serde_json::Value>,
    hashes: BTreeMap<String, u64>,
}

pub(crate) struct Outcome {
    line: String,
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Project {
    pub(crate) fn new() -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        fs::write(project.path("tiny.yaml"), CONFIG).unwrap();
        for song in ["train/one", "train/two", "valid/three"] {
            project.write_tone(&format!("{song}/low.wav"), 0.2, 8000, 2);
            project.write_tone(&format!("{song}/high.wav"), 2.0, 8000, 2);
        }
        project
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a 16-bit sine tone of 3,001 samples per channel.
    pub(crate) fn write_tone(
        &self,
        name: &str,
        radians_per_frame: f32,
        sample_rate: u32,
        channels: u16,
    ) {
        let spec = WavSpec {
            channels,
            sample_rate,
            bits_per_sample: 16,
            sample_format: SampleFormat::Int,
        };
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        let mut writer = WavWriter::create(self.path(name), spec).unwrap();
        for sample in 0..3001 * channels {
            writer
                .write_sample(
                    (8000.0 * (f32::from(sample / channels) * radians_per_frame).sin()) as i16,
                )
                .unwrap();
        }
        writer.finalize().unwrap();
    }

    /// Writes a mono file with a valid header and a NaN at sample 900.
    pub(crate) fn write_nan(&self, name: &str) {
        self.write_floats(name, |frame| if frame == 900 { f32::NAN } else { 0.1 });
    }

    pub(crate) fn write_floats(&self, name: &str, sample: impl Fn(usize) -> f32) {
        self.write_mono(name, 3001, sample);
    }

    pub(crate) fn write_tone_of(&self, name: &str, frames: usize, radians_per_frame: f32) {
        self.write_mono(name, frames, |frame| 0.3 * (frame as f32 * radians_per_frame).sin());
    }

    pub(crate) fn write_mono(&self, name: &str, frames: usize, sample: impl Fn(usize) -> f32) {
        let sample_format = SampleFormat::Float;
        let spec = WavSpec { channels: 1, sample_rate: 8000, bits_per_sample: 32, sample_format };
        let mut writer = WavWriter::create(self.path(name), spec).unwrap();
        (0..frames).for_each(|frame| writer.write_sample(sample(frame)).unwrap());
        writer.finalize().unwrap();
    }

    /// The contents of every file below `folder`, by relative path, except `.consort-outputs`.
    pub(crate) fn files(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(self.path(folder)).unwrap().map(Result::unwrap) {
            let name = entry.file_name().into_string().unwrap();
            if entry.path().is_dir() {
                let below =
                    self.files(format!("{folder}/{name}").trim_start_matches('/')).into_iter();
                files.extend(below.map(|(path, bytes)| (format!("{name}/{path}"), bytes)));
            } else if name != ".consort-outputs" {
                files.insert(name, fs::read(entry.path()).unwrap());
            }
        }
        files
    }

    pub(crate) fn log(&self, run: &str) -> Vec<serde_json::Value> {
        let text = fs::read_to_string(self.path(run).join("metrics.jsonl")).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Trains once for each `(devices, steps)` in `starts`, and returns what no number of devices may change.
    #[cfg(unix)]
    pub(crate) fn trained(&self, (line, run): (&str, &str), starts: &[(u32, u32)]) -> Trained {
        for (devices, steps) in starts {
            self.succeed(&format!(
                "{line} --out {run} --devices {devices} --set train.steps={steps}"
            ));
        }
        self.result_of(run)
    }

    pub(crate) fn result_of(&self, run: &str) -> Trained {
        let mut log = self.log(run);
        for line in log.iter_mut().filter_map(|line| line.as_object_mut()) {
            line.retain(|key, _| {
                !["seconds", "data_wait", "time", "ranks", "straggler"].contains(&key.as_str())
            });
        }
        let files = self.files(&format!("{run}/checkpoints/step-{}", log[log.len() - 1]["step"]));
        let files = files.into_iter().filter(|(name, _)| name.ends_with(".safetensors"));
        Trained {
            log,
            hashes: files
                .map(|(name, bytes)| {
                    (name, BuildHasherDefault::<DefaultHasher>::new().hash_one(bytes))
                })
                .collect(),
        }
    }

    /// The SDR that `validate` reports for these weights.
    #[track_caller]
    pub(crate) fn sdr(&self, weights: &str) -> f64 {
        let printed = self.succeed(&format!("validate {weights} --valid valid --json")).stdout;
        let record: serde_json::Value = serde_json::from_str(&printed).unwrap();
        record["metrics"]["sdr"].as_f64().unwrap()
    }

    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_consort"));
        command.args(line.split_whitespace()).current_dir(self.0.path()).env_clear();
        command
    }

    pub(crate) fn run(&self, line: &str) -> Outcome {
        Outcome::of(&mut self.command(line))
    }

    /// Runs a command that cannot write files larger than 5 KiB.
    #[cfg(unix)]
    pub(crate) fn run_with_small_disk(&self, line: &str) -> Outcome {
        let (mut shell, limited) =
            (Command::new("/bin/sh"), r#"trap "" XFSZ; ulimit -f 10; exec "$0" "$@""#);
        shell.args(["-c", limited, env!("CARGO_BIN_EXE_consort")]).current_dir(self.0.path());
        Outcome::of(shell.args(line.split_whitespace()).env_clear())
    }

    #[track_caller]
    pub(crate) fn succeed(&self, line: &str) -> Outcome {
        self.run(line).success()
    }

    #[track_caller]
    pub(crate) fn is_refused(&self, line: &str, expected: &[&str]) {
        self.run(line).is_refusal(expected);
    }
}

impl Outcome {
    pub(crate) fn of(command: &mut Command) -> Self {
        let (output, text) = (command.output().unwrap(), |bytes| String::from_utf8(bytes).unwrap());
        Self {
            line: format!("{:?}", Vec::from_iter(command.get_args())),
            status: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    #[track_caller]
    pub(crate) fn success(self) -> Self {
        assert_eq!(self.status, Some(0), "{}: {}", self.line, self.stderr);
        self
    }

    #[track_caller]
    pub(crate) fn is_refusal(&self, expected: &[&str]) {
        let Self { line, status, stdout, stderr } = self;
        assert_eq!((*status, stdout.as_str()), (Some(2), ""), "{line}: {stderr}");
        let error = stderr.split_once("error: ").map_or("", |(_, error)| error);
        assert!(expected.iter().all(|text| error.contains(text)), "{line}: {stderr}");
    }
}
