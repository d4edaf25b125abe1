//! The doctor's report, which prints as text and serialises as JSON.

use std::fmt;

use consort_data::Costs;
use serde::Serialize;

use super::ScalingReport;
use crate::GpuReport;

/// The result of [`examine`](super::examine). It displays as a report for a person to read.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The GPU, unless the job runs on the CPU.
    pub gpu: Option<GpuReport>,
    /// Facts about the data, such as which files make up each stem.
    pub notes: Vec<String>,
    /// Warnings: problems that would not keep training from starting.
    pub findings: Vec<Finding>,
    /// How much of the audio there was time to decode.
    pub checked: Coverage,
    /// The time spent loading an example.
    pub loader: LoaderReport,
    /// The time and memory of a training step.
    pub step: StepReport,
    /// The predicted speed-up, if the job has several devices.
    pub scaling: Option<ScalingReport>,
    /// The bottleneck, in plain words.
    pub verdict: String,
}

/// One kind of problem, with its first few cases.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The kind of problem, such as `bad_file` or `clipping`.
    pub kind: &'static str,
    /// What was found, and where.
    pub message: String,
}

/// How many items, such as files or songs, were fully decoded.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Coverage {
    /// The training items that were decoded.
    pub train: usize,
    /// The total number of training items.
    pub train_total: usize,
    /// The validation items that were decoded.
    pub valid: usize,
    /// The total number of validation items.
    pub valid_total: usize,
}

/// The cost of loading examples, from the files to a batch.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LoaderReport {
    /// Examples that one core loads per second.
    pub examples_per_cpu_second: f64,
    /// The number of examples timed.
    pub examples: u64,
    /// Milliseconds per example spent waiting for the disk or a decoder, on top of the CPU time.
    pub disk_ms_per_example: f64,
    /// The fraction of audio blocks served from the cache of decoded audio, or `None` if the cache was never read.
    pub cache_hit_rate: Option<f64>,
    /// Whether loading would take over a tenth of the run's time.
    pub is_bottleneck: bool,
    /// The loading stages, slowest first.
    pub stages: Vec<StageCost>,
}

/// One stage of loading.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StageCost {
    /// The stage's name, such as `reading`, `batching` or an augmentation's key.
    pub stage: &'static str,
    /// The part of the example that the stage works on, such as a stem, or `None` for the whole example.
    pub part: Option<String>,
    /// CPU milliseconds per example, averaged over all examples, including those that the stage skips.
    pub cpu_ms_per_example: f64,
    /// The stage's share of the total loading time, from 0 to 1.
    pub share: f64,
}

/// The cost of one optimizer step on one device, without data loading or communication between devices.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepReport {
    /// The step's wall-clock time.
    pub seconds: f64,
    /// The process's peak memory (resident size on a CPU), if the system reports it.
    pub memory_mib: Option<f64>,
    /// The memory that was available to the job.
    pub available_mib: Option<f64>,
    /// Whether time and memory are extrapolated from a smaller step.
    pub estimated: bool,
}

impl LoaderReport {
    pub(super) fn new(costs: &Costs, cache_hit_rate: Option<f64>, is_bottleneck: bool) -> Self {
        let total_secs = costs.cpu_secs_per_example();
        let stages = costs.stages.iter().map(|((stage, part), time)| {
            let secs = time.cpu.as_secs_f64() / costs.examples.max(1) as f64;
            let part = Some(part.clone()).filter(|part| !part.is_empty());
            StageCost { stage, part, cpu_ms_per_example: 1e3 * secs, share: secs / total_secs }
        });
        let mut stages = Vec::from_iter(stages);
        stages.sort_by(|a, b| b.share.total_cmp(&a.share));
        Self {
            examples_per_cpu_second: total_secs.recip(),
            examples: costs.examples,
            disk_ms_per_example: 1e3 * costs.waiting_secs_per_example(),
            cache_hit_rate,
            is_bottleneck,
            stages,
        }
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { gpu, notes, findings, checked, loader, step, scaling, verdict } = self;
        gpu.iter().try_for_each(|gpu| writeln!(f, "{gpu}\n"))?;
        notes.iter().try_for_each(|note| writeln!(f, "{note}\n"))?;
        let Coverage { train, train_total, valid, valid_total } = checked;
        let outcome = if findings.is_empty() { "no faults found" } else { "see the warnings" };
        write!(f, "data: {outcome}")?;
        match train_total {
            0 => writeln!(f, "; the doctor decodes only audio files")?,
            _ => writeln!(
                f,
                "; decoded {train} of {train_total} for training and {valid} of {valid_total} for validation"
            )?,
        }
        findings.iter().try_for_each(|finding| writeln!(f, "warning: {}", finding.message))?;

        let LoaderReport { examples_per_cpu_second: speed, examples, .. } = loader;
        let hits = loader.cache_hit_rate.map(|it| format!(", cache hit rate {:.0}%", 100.0 * it));
        let hits = hits.unwrap_or_default();
        writeln!(f, "\nloader: {speed:.1} examples per CPU second ({examples} timed{hits})")?;
        for StageCost { stage, part, cpu_ms_per_example: ms, share } in &loader.stages {
            let part = part.as_ref().map(|part| format!(" on {part}")).unwrap_or_default();
            writeln!(f, "{ms:10.3} ms {:5.1}%  {stage}{part}", 100.0 * share)?;
        }

        let memory = step.memory_mib.map(|mib| format!(", {mib:.0} MiB")).unwrap_or_default();
        let how = if step.estimated { "estimated from a smaller step" } else { "measured" };
        writeln!(f, "\nstep: {:.3} s{memory} on each device ({how})", step.seconds)?;
        scaling.iter().try_for_each(|scaling| writeln!(f, "\n{scaling}"))?;
        write!(f, "\nverdict: {verdict}")
    }
}
