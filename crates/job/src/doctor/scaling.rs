//! Predicts how much faster several devices train than one, and what limits that.

use std::fmt;

use serde::Serialize;

use super::link::Link;

/// The small collective operations of a step, apart from its buckets of gradients.
const CALLS_PER_STEP: f64 = 8.0;
/// The backward pass's share of a micro-batch's time.
const BACKWARD_SHARE: f64 = 2.0 / 3.0;
/// A loss of less than this share of a step is not worth naming.
const NEGLIGIBLE: f64 = 0.05;

/// What the doctor has measured of a job.
#[derive(Clone, Copy)]
pub(super) struct Measured {
    pub(super) devices: usize,
    pub(super) micro_batches: usize,
    /// One micro-batch's forward and backward pass.
    pub(super) pass_secs: f64,
    /// The rest of a step, which is mostly the optimizer.
    pub(super) update_secs: f64,
    /// One thread's time to load a step's examples.
    pub(super) loading_secs: f64,
    pub(super) gradient_bytes: usize,
    pub(super) link: Link,
    pub(super) is_on_gpu: bool,
    /// The threads of each rank, and of a job with one device.
    pub(super) threads: [usize; 2],
    /// The cores of a host, divided by its ranks.
    pub(super) cores_per_rank: f64,
}

/// The predicted gain from the job's devices.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ScalingReport {
    /// The number of devices.
    pub devices: usize,
    /// How many times as fast as one device they train.
    pub speed_up: f64,
    /// The predicted time of a step, with loading and communication.
    pub seconds: f64,
    /// The same on one device.
    pub one_device_seconds: f64,
    /// The part of `seconds` in which the devices wait for communication.
    pub communication_seconds: f64,
    /// The measured speed of an all-reduce, in GB of each rank's tensors per second.
    pub link_gb_per_second: f64,
    /// What loses the most time: `cores`, `uneven_split`, `communication` or `loading`; `None` if nothing loses much.
    pub limit: Option<&'static str>,
    /// That limit in plain words, with the way out.
    pub explanation: String,
}

impl Measured {
    /// The seconds that loading adds to a step that otherwise takes `step_secs`, with `threads` on all devices together.
    fn loading_delay(&self, threads: f64, step_secs: f64) -> f64 {
        // On a GPU the loader works beside the model, and on the CPU they take turns.
        (self.loading_secs / threads - if self.is_on_gpu { step_secs } else { 0.0 }).max(0.0)
    }

    pub(super) fn predict(&self) -> ScalingReport {
        let Self { devices, micro_batches, pass_secs, update_secs, link, is_on_gpu, .. } = *self;
        let ([threads, one_device_threads], count) =
            (self.threads.map(|threads| threads as f64), devices as f64);
        let (cores, most) = (threads.min(self.cores_per_rank), micro_batches.div_ceil(devices));
        // Times on the CPU were measured with `threads`, and are taken to scale with the cores.
        let [slowdown, one_device_slowdown] =
            [cores, one_device_threads.min(self.cores_per_rank * count)].map(|cores| {
                if is_on_gpu { 1.0 } else { threads.min(self.cores_per_rank * count) / cores }
            });
        let work_secs = micro_batches as f64 * pass_secs + update_secs;
        let one_compute = work_secs * one_device_slowdown;
        let one_device_seconds = one_compute + self.loading_delay(one_device_threads, one_compute);

        let compute = (most as f64 * pass_secs + update_secs / count) * slowdown;
        // Half of an all-reduce sums the gradients, which a GPU does during the backward pass. The rest gathers weights.
        let half = 0.5 * self.gradient_bytes as f64 / link.bytes_per_sec;
        let hidden = if is_on_gpu { half.min(BACKWARD_SHARE * pass_secs) } else { 0.0 };
        let communication = 2.0 * half - hidden + CALLS_PER_STEP * link.latency_secs;
        let loading = self.loading_delay(cores * count, compute + communication);
        let seconds = compute + communication + loading;

        let even_compute = work_secs * slowdown / count;
        let (host_cores, gb) = (self.cores_per_rank * count, self.gradient_bytes as f64 / 1e9);
        let losses = [
            (
                "cores",
                even_compute - one_compute / count,
                format!(
                    "the ranks share {host_cores:.0} cores, so more ranks add no more cores; use GPUs, or more hosts"
                ),
            ),
            (
                "uneven_split",
                compute - even_compute,
                format!(
                    "{micro_batches} micro-batches do not split evenly, so some devices wait while others run {most}; \
                 make batch.global / batch.micro a multiple of {devices}"
                ),
            ),
            (
                "communication",
                communication,
                format!(
                    "communication takes {communication:.3} s of each step, for {gb:.3} GB of gradients; raise \
                 batch.global, so that each device has more work between two sums"
                ),
            ),
            (
                "loading",
                loading - (one_device_seconds - one_compute) / count,
                format!("data loading adds {loading:.3} s to each step; see the verdict"),
            ),
        ];
        let worst = losses.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
        let (limit, explanation) =
            worst.filter(|loss| loss.1 > NEGLIGIBLE * seconds).map(|loss| (loss.0, loss.2)).unzip();
        ScalingReport {
            devices,
            speed_up: one_device_seconds / seconds,
            seconds,
            one_device_seconds,
            communication_seconds: communication,
            link_gb_per_second: link.bytes_per_sec / 1e9,
            limit,
            explanation: explanation.unwrap_or_else(|| "nothing loses over 5% of a step".into()),
        }
    }
}

impl fmt::Display for ScalingReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            devices,
            speed_up,
            seconds,
            one_device_seconds,
            link_gb_per_second,
            explanation,
            ..
        } = self;
        write!(
            f,
            "speed-up: {devices} devices are predicted to be {speed_up:.2} times as fast as one ({seconds:.3} s a step, \
             against {one_device_seconds:.3} s; the link sums {link_gb_per_second:.2} GB/s)\n  limit: {explanation}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FOUR_GPUS: Measured = Measured {
        devices: 4,
        micro_batches: 8,
        pass_secs: 0.3,
        update_secs: 0.1,
        loading_secs: 1.0,
        gradient_bytes: 1_000_000_000,
        link: Link { latency_secs: 0.0, bytes_per_sec: 100e9 },
        is_on_gpu: true,
        threads: [4, 16],
        cores_per_rank: 4.0,
    };

    #[test]
    fn each_limit_is_named_and_has_its_speed_up() {
        let on_cpu =
            Measured { is_on_gpu: false, loading_secs: 0.0, gradient_bytes: 0, ..FOUR_GPUS };
        let cases = [
            (FOUR_GPUS, None, 2.5 / 0.63),
            (Measured { micro_batches: 5, ..FOUR_GPUS }, Some("uneven_split"), 1.6 / 0.63),
            (
                Measured { link: Link { latency_secs: 0.0, bytes_per_sec: 1e9 }, ..FOUR_GPUS },
                Some("communication"),
                2.5 / 1.425,
            ),
            (Measured { loading_secs: 32.0, ..FOUR_GPUS }, Some("loading"), 2.5 / 2.0),
            (on_cpu, Some("cores"), 1.0),
            (Measured { threads: [4, 4], ..on_cpu }, None, 4.0),
            (Measured { threads: [1, 1], cores_per_rank: 0.5, ..on_cpu }, Some("cores"), 2.0),
        ];
        for (measured, limit, speed_up) in cases {
            let report = measured.predict();
            assert!(report.limit == limit && (report.speed_up - speed_up).abs() < 1e-9, "{report}");
        }
    }
}
