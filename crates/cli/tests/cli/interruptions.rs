//! A run survives being killed, stop signals and a full disk.

use std::{
    env, fs,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};

use crate::project::{Project, TRAIN};

/// Settings under which a checkpoint holds every kind of state: BatchNorm statistics, EMA, schedule and best scores.
const SETTINGS: &str = "--set batch.global=4 --set batch.micro=2 --set model.norm=BatchNorm \
    --set ema.decay=0.9 --set validation.every=5 --set schedule.patience=0 \
    --set checkpoint.every=3 --set checkpoint.keep_best=2";

fn line(run: &str, devices: usize, steps: usize) -> String {
    let train = TRAIN.replace("--out run", &format!("--out {run}"));
    format!("{train} {SETTINGS} --devices {devices} --set train.steps={steps}")
}

fn start(project: &Project, line: &str) -> Child {
    let messages = fs::File::create(project.path("messages")).unwrap();
    project.command(line).stdout(Stdio::null()).stderr(messages).spawn().unwrap()
}

#[track_caller]
fn wait_until(project: &Project, process: &mut Child, mut is_time: impl FnMut() -> bool) {
    while !is_time() {
        let messages = || fs::read_to_string(project.path("messages")).unwrap();
        assert!(process.try_wait().unwrap().is_none(), "it ended too soon: {}", messages());
        thread::sleep(Duration::from_micros(200));
    }
}

fn logged_steps(project: &Project, run: &str) -> usize {
    let log = fs::read_to_string(project.path(run).join("metrics.jsonl"));
    log.map_or(0, |log| log.matches(r#""event":"step""#).count())
}

/// Finishes `run`, and compares it with a run that was never interrupted.
#[track_caller]
fn assert_ends_as_unbroken(project: &Project, run: &str, devices: usize) {
    let steps = logged_steps(project, run) + 4;
    let unbroken = format!("{run}-unbroken");
    let runs = [run, &unbroken].map(|run| {
        project.succeed(&line(run, devices, steps));
        let checkpoint = project.path(run).join(format!("checkpoints/step-{steps}"));
        let files =
            ["model.safetensors", "optimizer.safetensors", "average.safetensors", "progress.json"];
        let fields = ["event", "step", "loss", "lr", "batch", "metrics", "is_best"];
        let log = project.log(run).into_iter().map(|line| fields.map(|field| line[field].clone()));
        (files.map(|file| fs::read(checkpoint.join(file)).unwrap()), Vec::from_iter(log))
    });
    assert_eq!(runs[0].1, runs[1].1);
    assert!(runs[0].0 == runs[1].0, "the checkpoints differ");
    assert_eq!(logged_steps(project, run), steps);
}

/// `cargo xtask stress` runs this test with many more kills.
#[test]
fn a_run_killed_at_random_moments_ends_as_an_unbroken_one() {
    let setting = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    let (kills, seed) = (setting("STRESS_KILLS", 6), setting("STRESS_SEED", 0));
    let (project, mut random) = (Project::new(), fastrand::Rng::with_seed(seed));
    for devices in [1, 2] {
        let run = format!("on-{devices}");
        let unfinished = project.path(&run).join("checkpoints/.unfinished");
        let change = || fs::metadata(&unfinished).and_then(|folder| folder.modified()).ok();
        let mut in_saves = 0;
        for kill in 0..kills {
            let (steps, before) = (logged_steps(&project, &run) + random.usize(1..6), change());
            let mut process = start(&project, &line(&run, devices, 1_000_000));
            // Successive kills cycle through three moments: during start-up, during a save, and during some later step.
            let max_micros = [100_000, 1_000, 20_000][kill as usize % 3];
            wait_until(&project, &mut process, || match kill % 3 {
                0 => true,
                1 => change().is_some_and(|time| Some(time) != before),
                _ => logged_steps(&project, &run) >= steps,
            });
            thread::sleep(Duration::from_micros(random.u64(..max_micros)));
            process.kill().and_then(|()| process.wait()).unwrap();
            in_saves += usize::from(change().is_some_and(|time| Some(time) != before));
        }
        assert_ends_as_unbroken(&project, &run, devices);
        let steps = logged_steps(&project, &run);
        #[allow(clippy::print_stdout)]
        {
            println!(
                "{devices} ranks: {kills} kills, {in_saves} in saves; {steps} steps, the same bytes"
            );
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_job_whose_ranks_are_killed_carries_on_by_itself_and_ends_as_an_unbroken_one() {
    let (project, mut random) = (Project::new(), fastrand::Rng::with_seed(0));
    let flags = "--set batch.micro=1 --set dist.restarts=4";
    let mut job = start(&project, &format!("{} {flags}", line("run", 4, 80)));
    let children = format!("/proc/{0}/task/{0}/children", job.id());
    for (rank, step) in [4, 20, 36, 52].into_iter().enumerate() {
        wait_until(&project, &mut job, || logged_steps(&project, "run") >= step);
        thread::sleep(Duration::from_micros(random.u64(..5000)));
        let ranks = fs::read_to_string(&children).unwrap();
        let victim = ranks.split_whitespace().nth(rank).unwrap().parse().unwrap();
        kill_process(Pid::from_raw(victim).unwrap(), Signal::KILL).unwrap();
        let messages = || fs::read_to_string(project.path("messages")).unwrap();
        wait_until(&project, &mut job, || {
            messages().contains(&format!("({} of 4 restarts)", rank + 1))
        });
    }
    assert!(job.wait().unwrap().success());
    project.succeed(&format!("{} --set batch.micro=1", line("unbroken", 1, 80)));
    assert_eq!(project.result_of("run"), project.result_of("unbroken"));
}

#[test]
fn a_signal_saves_the_last_step_on_all_ranks_and_ends_the_run() {
    let project = Project::new();
    let signals =
        [(Signal::INT, "SIGINT", 1), (Signal::TERM, "SIGTERM", 2), (Signal::USR1, "SIGUSR1", 2)];
    // Test SIGHUP only if it is not ignored (bit 0 of `SigIgn`), as it is under `nohup`: the run would inherit that.
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let gets_sighup = status.lines().any(|line| {
        line.starts_with("SigIgn") && line.ends_with(|digit| "02468ace".contains(digit))
    });
    let hangups = [1, 2].map(|devices| (Signal::HUP, "SIGHUP", devices));
    for (signal, name, devices) in
        signals.into_iter().chain(hangups.into_iter().filter(|_| gets_sighup))
    {
        let run = &format!("{name}-{devices}");
        let mut process = start(&project, &line(run, devices, 1_000_000));
        wait_until(&project, &mut process, || logged_steps(&project, run) > 3);
        kill_process(Pid::from_child(&process), signal).unwrap();
        assert_eq!(process.wait().unwrap().code(), Some(128 + signal.as_raw()));

        let (steps, messages) = (logged_steps(&project, run), project.path("messages"));
        let messages = fs::read_to_string(messages).unwrap();
        assert!(messages.contains(&format!("stopped by {name} after step {steps}")), "{messages}");
        assert!(project.path(run).join(format!("checkpoints/step-{steps}")).is_dir());
        assert_ends_as_unbroken(&project, run, devices);
    }
}

#[test]
fn a_full_disk_is_reported_and_harms_no_checkpoint() {
    let project = Project::new();
    project.succeed(&line("run", 1, 5));
    let size =
        fs::metadata(project.path("run/checkpoints/step-5/optimizer.safetensors")).unwrap().len();
    // Limit files to just under the optimizer file's size, so the log still fits. `ulimit -f` counts 512-byte blocks.
    let limited = format!(r#"trap "" XFSZ; ulimit -f {}; exec "$0" "$@""#, size / 512 - 1);
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &limited, env!("CARGO_BIN_EXE_consort")]).current_dir(project.path(""));
    let output =
        shell.args(line("run", 1, 1_000_000).split_whitespace()).env_clear().output().unwrap();

    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(messages.contains("error: cannot write run/checkpoints/step-6"), "{messages}");
    assert_eq!(output.status.code(), Some(1));
    assert!(logged_steps(&project, "run") <= 9, "it trained on past the next save");
    assert!(!project.path("run/checkpoints/.unfinished").exists());
    assert_ends_as_unbroken(&project, "run", 1);
}
