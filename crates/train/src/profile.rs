//! A run's profile: the time of each op, as a table and as a trace for Perfetto.

use std::{
    collections::BTreeMap,
    fmt, fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use consort_ops::{CoreTimes, OpTime, Precision, Profiler};
use serde_json::{Value, json};

use crate::{
    report::replace,
    times::{Lap, Phase},
};

/// The first steps are left out, since they allocate memory and build tables that later steps reuse.
const WARM_UP_STEPS: u64 = 2;
const TRACED_STEPS: u64 = 5;
/// No further step is traced once there are this many spans.
const ENOUGH_SPANS: usize = 100_000;

/// The time per op of one rank's steps. It displays as a table.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Profile {
    /// The number of steps that were timed.
    pub steps: u64,
    /// The number of earlier steps that were left out as warm-up.
    pub warm_up_steps: u64,
    /// The last step that was timed.
    pub last_step: u64,
    /// The cost of each op, as `[forward, backward]`.
    pub ops: BTreeMap<&'static str, [OpCost; 2]>,
    /// The seconds spent outside any op, by phase of the step, such as `data` or `optimizer`.
    pub outside_ops: BTreeMap<&'static str, f64>,
    /// The predicted time on other numbers of cores, of each op and of each phase outside ops. Empty on a GPU.
    pub by_cores: BTreeMap<&'static str, CoreTimes>,
    /// The number of cores that the kernels split their work for.
    pub split_cores: usize,
    /// The measured peak FLOP/s of this rank's threads, if the rank runs CPU kernels.
    pub peak_flops: Option<f64>,
    /// The trace's file, if it could be written.
    pub trace: Option<PathBuf>,
}

/// Totals over all calls of an op.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct OpCost {
    /// The number of calls.
    pub calls: u64,
    /// The time of the calls, excluding nested ops.
    pub secs: f64,
    /// The floating-point operations of the calls' matrix products.
    pub flops: f64,
}

/// Collects a [`Profile`] and its trace, in memory that does not grow with the run.
pub(crate) struct Profiling {
    profile: Profile,
    /// Chrome's trace events, each as JSON.
    spans: Vec<String>,
    is_trace_complete: bool,
    origin: Instant,
    rank: usize,
    /// The precision at which peak FLOP/s is measured; `None` on a GPU, where it is not measured.
    precision: Option<Precision>,
    path: PathBuf,
}

impl Profiling {
    pub(crate) fn start(run: &Path, rank: usize, precision: Option<Precision>) -> Self {
        Self {
            profile: Profile { peak_flops: peak_flops(precision), ..Profile::default() },
            spans: Vec::new(),
            is_trace_complete: false,
            origin: Instant::now(),
            rank,
            precision,
            path: run.join(format!("profile/rank-{rank}.json")),
        }
    }

    /// Adds a step. `laps` are its phases (data, forward and so on) in time order, and `ops` are the ops that it ran.
    /// `clock` is the profiler's clock at the step's start.
    pub(crate) fn add(&mut self, step: u64, mut clock: CoreTimes, laps: &[Lap], ops: &[OpTime]) {
        let (Some(first), Some(last)) = (laps.first(), laps.last()) else { return };
        let profile = &mut self.profile;
        // A warm-up step is kept until a later step replaces it, so that a short run has a profile too.
        if profile.steps == 1 && profile.warm_up_steps < WARM_UP_STEPS {
            let (warm_up_steps, peak_flops) = (profile.warm_up_steps + 1, profile.peak_flops);
            *profile = Profile { warm_up_steps, peak_flops, ..Profile::default() };
            self.spans.clear();
        }
        (profile.steps, profile.last_step) = (profile.steps + 1, step);
        profile.split_cores = consort_ops::split_cores();
        let mut add_times = |name, times| {
            if self.precision.is_some() {
                let sum = profile.by_cores.entry(name).or_default();
                *sum = *sum + times;
            }
        };
        for lap in laps {
            *profile.outside_ops.entry(lap.phase.name()).or_default() += lap.secs();
            add_times(lap.phase.name(), lap.clock - std::mem::replace(&mut clock, lap.clock));
        }
        for op in ops {
            let phase = laps.iter().find(|lap| op.start < lap.end).unwrap_or(last).phase;
            let pass = match phase {
                Phase::Forward => 0,
                Phase::Backward => 1,
                _ => continue,
            };
            let (cost, secs) =
                (&mut profile.ops.entry(op.name).or_default()[pass], op.own_duration.as_secs_f64());
            *cost = OpCost {
                calls: cost.calls + 1,
                secs: cost.secs + secs,
                flops: cost.flops + op.flops,
            };
            *profile.outside_ops.entry(phase.name()).or_default() -= secs;
            add_times(op.name, op.own_times);
            add_times(phase.name(), CoreTimes::default() - op.own_times);
        }
        if self.is_trace_complete {
            return;
        }

        self.span("step", "step", first.start, last.end - first.start, json!({ "step": step }));
        for lap in laps {
            self.span(lap.phase.name(), "phase", lap.start, lap.end - lap.start, json!({}));
        }
        for op in ops {
            let own_us = microseconds(op.own_duration);
            let [serial_us, longest_us] =
                [op.own_times.serial_secs(), op.own_times.longest_task_secs()]
                    .map(|secs| (1e6 * secs).round());
            let args = json!({ "dims": op.dims, "flops": op.flops, "own_us": own_us, "serial_us": serial_us, "longest_tasks_us": longest_us });
            let category = if op.is_backward { "backward" } else { "forward" };
            self.span(op.name, category, op.start, op.duration, args);
        }
        let Profile { steps, warm_up_steps, .. } = self.profile;
        if warm_up_steps == WARM_UP_STEPS
            && (steps == TRACED_STEPS || self.spans.len() >= ENOUGH_SPANS)
        {
            self.write_trace();
        }
    }

    pub(crate) fn finish(mut self) -> Option<Profile> {
        if self.profile.steps == 0 {
            return None;
        }
        if !self.is_trace_complete {
            self.write_trace();
        }
        // Measure the peak again, since other work on the machine may have lowered the first measurement.
        let peaks = self.profile.peak_flops.zip(peak_flops(self.precision));
        Some(Profile { peak_flops: peaks.map(|(first, last)| first.max(last)), ..self.profile })
    }

    fn span(&mut self, name: &str, category: &str, start: Instant, length: Duration, args: Value) {
        let span = json!({
            "name": name, "cat": category, "ph": "X", "pid": self.rank + 1, "tid": self.rank + 1,
            "ts": microseconds(start - self.origin), "dur": microseconds(length), "args": args,
        });
        self.spans.push(span.to_string());
    }

    fn write_trace(&mut self) {
        self.is_trace_complete = true;
        let args = json!({ "name": format!("rank {}", self.rank) });
        let name = json!({ "name": "process_name", "ph": "M", "pid": self.rank + 1, "args": args });
        let spans = std::mem::take(&mut self.spans).join(",\n");
        let text = format!("{{\"traceEvents\":[\n{name},\n{spans}\n]}}\n");
        let folder = self.path.parent().map_or(Ok(()), fs::create_dir_all);
        match folder.and_then(|()| replace(&self.path, "unfinished", text.as_bytes())) {
            Ok(()) => self.profile.trace = Some(self.path.clone()),
            Err(error) => tracing::warn!("cannot write {}: {error}", self.path.display()),
        }
    }
}

fn peak_flops(precision: Option<Precision>) -> Option<f64> {
    precision?.scope(Profiler::peak_flops)
}

fn row_name(op_or_phase: &str) -> String {
    match op_or_phase {
        "forward" | "backward" => format!("{op_or_phase}, between ops"),
        "data" => "waiting for data".to_owned(),
        _ => op_or_phase.to_owned(),
    }
}

fn microseconds(duration: Duration) -> f64 {
    duration.as_nanos() as f64 / 1e3
}

impl Profile {
    /// The total duration of the timed steps.
    pub fn secs(&self) -> f64 {
        let in_ops = self.ops.values().flatten().map(|cost| cost.secs);
        in_ops.chain(self.outside_ops.values().copied()).sum()
    }

    /// The floating-point operations of all matrix products in the timed steps.
    pub fn flops(&self) -> f64 {
        self.ops.values().flatten().map(|cost| cost.flops).sum()
    }

    /// The predicted duration of the timed steps on other numbers of cores.
    pub fn core_times(&self) -> CoreTimes {
        self.by_cores.values().fold(CoreTimes::default(), |sum, &times| sum + times)
    }

    /// The table of what limits a step on more cores, with the rows that would waste the most time first.
    fn scaling_lines(&self) -> Vec<String> {
        const ROWS: usize = 8;
        let millis = |secs: f64| 1e3 * secs / self.steps as f64;
        let row = |name: &str, times: &CoreTimes| {
            let [one, serial, longest] =
                [times.secs_on(1), times.serial_secs(), times.longest_task_secs()].map(millis);
            let [two, some, many] = [2, 16, 64].map(|cores| millis(times.secs_on(cores)));
            format!(
                "{:24} {one:9.1} {serial:9.1} {longest:13.1} | {two:9.1} {some:9.1} {many:9.1}",
                row_name(name)
            )
        };
        let waste = |times: &CoreTimes| times.secs_on(16) - times.secs_on(1) / 16.0;
        let mut parts = Vec::from_iter(&self.by_cores);
        parts.sort_by(|a, b| waste(b.1).total_cmp(&waste(a.1)));
        let (total, cores) = (self.core_times(), self.split_cores);
        let [two, some, many] = [2, 16, 64].map(|cores| total.speed_up(cores));
        let mut lines = vec![
            format!(
                "what limits more cores, in predicted ms, with work split for {cores} (runtime.split_cores):"
            ),
            format!("{:24}    1 core    serial longest tasks |   2 cores  16 cores  64 cores", ""),
        ];
        lines.extend(parts.into_iter().take(ROWS).map(|(name, times)| row(name, times)));
        lines.push(row("step", &total));
        lines.push(format!("{:58} | {two:9.2} {some:9.2} {many:9.2}", "predicted speed-up"));
        lines
    }

    /// Formats `secs` as milliseconds per step and as a share of the total time.
    fn share(&self, secs: f64) -> String {
        format!("{:9.1} {:5.1}%", 1e3 * secs / self.steps as f64, 100.0 * secs / self.secs())
    }

    /// Formats an op's forward or backward columns: calls per step, time, GFLOP/s, and share of the peak.
    fn columns(&self, &OpCost { calls, secs, flops }: &OpCost) -> String {
        let speed = (flops > 0.0).then_some(flops / secs);
        let of_peak =
            speed.zip(self.peak_flops).map(|(it, peak)| format!("{:.0}%", 100.0 * it / peak));
        let speed = speed.map(|speed| format!("{:.1}", speed / 1e9));
        let [speed, of_peak] = [speed, of_peak].map(Option::unwrap_or_default);
        format!("{:6} {} {speed:>7} {of_peak:>5}", calls.div_ceil(self.steps), self.share(secs))
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |text: String| writeln!(formatter, "{}", text.trim_end());
        let (first, last) = (self.last_step + 1 - self.steps, self.last_step);
        line(match self.warm_up_steps {
            WARM_UP_STEPS => format!("profile: steps {first} to {last}, on average"),
            _ => format!("profile: step {last}, which is one of the warm-up steps; run more steps"),
        })?;
        line(format!("{:41} | {:^37} | {:^37}", "", "forward", "backward"))?;
        let pass = " calls        ms  share GFLOP/s  peak";
        line(format!("{:24} {:>9} {:>6} | {pass} | {pass}", "op", "ms", "share"))?;
        let mut ops =
            Vec::from_iter(self.ops.iter().map(|(name, it)| (it[0].secs + it[1].secs, name, it)));
        ops.sort_by(|a, b| b.0.total_cmp(&a.0));
        for (secs, name, passes) in ops {
            let [forward, backward] = passes.each_ref().map(|cost| self.columns(cost));
            line(format!("{name:24} {} | {forward} | {backward}", self.share(secs)))?;
        }
        let mut phases = Vec::from_iter(&self.outside_ops);
        phases.sort_by(|a, b| b.1.total_cmp(a.1));
        for (&phase, &secs) in phases {
            line(format!("{:24} {}", row_name(phase), self.share(secs)))?;
        }
        let speed = self.flops() / self.secs();
        write!(
            formatter,
            "{:24} {}   {:.1} GFLOP/s",
            "step",
            self.share(self.secs()),
            speed / 1e9
        )?;
        if let Some(peak) = self.peak_flops {
            let share = 100.0 * speed / peak;
            write!(formatter, ", {share:.0}% of the measured peak of {:.1}", peak / 1e9)?;
        }
        if !self.by_cores.is_empty() {
            write!(formatter, "\n{}", self.scaling_lines().join("\n"))?;
        }
        let Some(trace) = &self.trace else { return Ok(()) };
        write!(formatter, "\ntrace: {} (open it at ui.perfetto.dev)", trace.display())
    }
}
