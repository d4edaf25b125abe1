//! Where the time of loading goes, and what that means for a run.

use std::{collections::BTreeMap, time::Duration};

use consort_data::{Stopwatch, TimeSpent};
use consort_train::Demand;

/// The stage that reads, decodes and resamples.
pub(crate) const READING: &str = "reading";

/// The time that some examples have taken.
#[derive(Clone, Debug, Default)]
pub(crate) struct Costs {
    pub(crate) examples: u64,
    /// By stage and stem. The stem is empty for work on a whole example.
    pub(crate) stages: BTreeMap<(&'static str, String), TimeSpent>,
}

/// Gives each moment of a thread's work to one stage.
pub(crate) struct Meter {
    watch: Stopwatch,
    pub(crate) costs: Costs,
}

impl Meter {
    pub(crate) fn start() -> Self {
        Self { watch: Stopwatch::start(), costs: Costs::default() }
    }

    /// Gives the time since the last lap to `stage`.
    pub(crate) fn lap(&mut self, stage: &'static str, stem: &str) {
        *self.costs.stages.entry((stage, stem.to_owned())).or_default() += self.watch.lap();
    }
}

impl Costs {
    pub(crate) fn add(&mut self, other: Self) {
        self.examples += other.examples;
        for (stage, time) in other.stages {
            *self.stages.entry(stage).or_default() += time;
        }
    }

    pub(crate) fn cpu_secs_per_example(&self) -> f64 {
        self.total(|_| true).cpu.as_secs_f64() / self.examples.max(1) as f64
    }

    fn total(&self, is_counted: impl Fn(&str) -> bool) -> TimeSpent {
        let mut total = TimeSpent::default();
        let counted = self.stages.iter().filter(|((stage, _), _)| is_counted(stage));
        counted.for_each(|(_, time)| total += *time);
        total
    }

    /// The time of reading that neither the CPU nor the wait for a core explains.
    pub(crate) fn disk_secs_per_example(&self) -> f64 {
        let [reading, rest] = [true, false].map(|is| self.total(|stage| (stage == READING) == is));
        let crowding = rest.wall.div_duration_f64(rest.cpu.max(Duration::from_nanos(1))).max(1.0);
        let secs = reading.wall.as_secs_f64() / crowding - reading.cpu.as_secs_f64();
        secs.max(0.0) / self.examples.max(1) as f64
    }

    /// Names the costliest stage, and the cores that loading needs.
    pub(crate) fn verdict(&self, Demand { examples_per_sec, devices, .. }: Demand) -> String {
        let cpu_secs = |stage: &str| self.total(|it| it == stage).cpu.as_secs_f64();
        let stages = self.stages.keys().map(|(stage, _)| *stage);
        let stage = stages.max_by(|a, b| cpu_secs(a).total_cmp(&cpu_secs(b))).unwrap_or(READING);
        let share = 100.0 * cpu_secs(stage) / self.total(|_| true).cpu.as_secs_f64().max(1e-9);
        // A stem that has a small part of the stage is not worth naming.
        let stems = self.stages.iter().filter(|((own, stem), time)| {
            *own == stage && !stem.is_empty() && time.cpu.as_secs_f64() >= 0.05 * cpu_secs(stage)
        });
        let stems = match &Vec::from_iter(stems.map(|((_, stem), _)| stem.as_str()))[..] {
            [] => String::new(),
            [only] => format!(" on {only}"),
            [others @ .., last] => format!(" on {} and {last}", others.join(", ")),
        };
        let cores = examples_per_sec * self.cpu_secs_per_example();
        let cores = match cores {
            ..0.1 => "under 0.1".to_owned(),
            _ => format!("{cores:.*}", usize::from(cores < 10.0)),
        };
        let need = if devices == 1 { "device needs" } else { "devices need" };
        let usable = std::thread::available_parallelism().map_or(1, usize::from);
        let mut verdict = format!(
            "{stage}{stems} is {share:.0}% of loading; {devices} {need} {cores} cores for loading, \
             this machine has {usable}"
        );
        let disk_secs = self.disk_secs_per_example();
        if disk_secs > self.cpu_secs_per_example() {
            verdict += &format!(
                "; each example also waits {:.1} ms for the disk, which cache.uncompressed = true \
                 with a local cache.folder would spare",
                1e3 * disk_secs
            );
        }
        verdict
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_names_the_stage_its_stems_the_cores_and_a_slow_disk() {
        let verdict = |reading_wall_ms, crowding: u64| {
            let stage = |stage, stem: &str, cpu, wall: u64| {
                let [cpu, wall] = [cpu, wall * crowding].map(Duration::from_millis);
                ((stage, stem.to_owned()), TimeSpent { cpu, wall })
            };
            let stages = [
                stage(READING, "", 390, reading_wall_ms),
                stage("pitch_shift", "drums", 600, 600),
                stage("pitch_shift", "bass", 10, 10),
            ];
            let costs = Costs { examples: 10, stages: stages.into() };
            costs.verdict(Demand::new(90.0, 6))
        };
        let start = "pitch_shift on drums is 61% of loading; 6 devices need 9.0 cores";
        assert!(verdict(390, 1).starts_with(start), "{}", verdict(390, 1));
        assert!(!verdict(390, 8).contains("disk"));
        assert!(verdict(2390, 1).contains("waits 200.0 ms for the disk"));
    }
}
