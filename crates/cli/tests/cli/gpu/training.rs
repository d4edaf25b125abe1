//! Training on one GPU and on several, and runs that do not fit in GPU memory.

use std::{fs, process::Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::machine::assert_close;
use crate::{
    pretraining,
    project::{Project, TRAIN},
    speech, voice,
};

#[test]
fn a_checkpoint_does_not_depend_on_the_device_that_wrote_it() {
    let project = Project::new();
    let (cpu, gpu) = ("--device cpu", "--set runtime.cards=1");
    for (run, first, second) in [("cpu", cpu, cpu), ("from-gpu", gpu, cpu), ("to-gpu", cpu, gpu)] {
        for (steps, device) in [(3, first), (6, second)] {
            let settings = format!("--set train.steps={steps} --set ema.decay=0.9");
            let outcome = project.on_gpu(&format!("{TRAIN}-{run} {settings} {device}"), &[]);
            assert_eq!(outcome.success().stderr.contains("(Stand-in GPU)"), device == gpu);
        }
    }
    let expected = project.losses("run-cpu");
    let weights =
        |run| project.files(&format!("{run}/checkpoints/step-6")).remove("model.safetensors");
    for run in ["run-from-gpu", "run-to-gpu"] {
        // A few losses can round alike on both devices, but not all weights.
        assert!(weights(run) != weights("run-cpu"), "the GPU's kernels must have run");
        assert_close(&project.losses(run), &expected);
    }
    let [cpu_files, gpu_files] =
        ["cpu", "to-gpu"].map(|run| project.files(&format!("run-{run}/checkpoints/step-6")));
    assert!(cpu_files.keys().eq(gpu_files.keys()));
    for name in cpu_files.keys().filter(|name| name.ends_with(".safetensors")) {
        let header = |bytes: &[u8]| {
            bytes[..8 + usize::from_le_bytes(bytes[..8].try_into().unwrap())].to_vec()
        };
        assert_eq!(header(&cpu_files[name]), header(&gpu_files[name]), "{name}");
    }
    let config = String::from_utf8_lossy(&gpu_files["config.toml"]);
    assert!(!config.contains("\ndevice =") && !config.contains("cards = [1]"), "{config}");
}

/// When the lost GPU's rank is killed, the driver renumbers the others, and would offer GPU 3 as GPU 2.
#[test]
fn a_job_that_loses_a_gpu_goes_on_without_it_and_ends_on_the_bytes_of_one_gpu() {
    let project = Project::new();
    let line = |run: &str| {
        format!(
            "{TRAIN}-{run} --set batch.global=7 --set batch.micro=1 --set model.norm=BatchNorm --set ema.decay=0.9 \
             --set train.steps=6 --set checkpoint.every=1"
        )
    };
    project.on_gpu(&line("alone"), &[]).success();
    let mut command =
        project.gpu_command(&format!("{} --devices 3 --set dist.restarts=1", line("lost")));
    command.envs([("STAND_IN_GPUS", "4"), ("STAND_IN_LOST", "lost")]);
    let mut job = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    while !project.path("run-lost/checkpoints/step-2").exists() {
        assert!(job.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    fs::write(project.path("lost"), "1").unwrap();
    let ranks = fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.id())).unwrap();
    let victim = ranks.split_whitespace().nth(1).unwrap().parse().unwrap();
    kill_process(Pid::from_raw(victim).unwrap(), Signal::KILL).unwrap();

    let output = job.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !stderr.contains("stand-in: "), "{stderr}");
    for text in
        ["rank 1: its GPU is gone", "going on with 2 of 3 GPUs", "devices: 2 (Stand-in GPU)"]
    {
        assert!(stderr.contains(text), "{stderr}");
    }
    assert_eq!(project.result_of("run-lost"), project.result_of("run-alone"));
}

#[test]
fn two_ranks_need_a_gpu_each() {
    let (project, line) = (Project::new(), format!("{TRAIN} --devices 2 --set batch.micro=1"));
    let shared = ["ranks 0 and 1 would train on the same GPU"];
    project.on_gpu(&format!("{line} --set runtime.cards=0"), &[]).is_refusal(&shared);
    project.on_gpu(&line, &[("STAND_IN_GPUS", "1")]).is_refusal(&shared);
}

/// As under `srun --gpus-per-task=1`, where every rank sees a GPU 0.
#[test]
fn ranks_that_each_see_one_gpu_take_it_unless_it_is_the_same() {
    let project = Project::new();
    let line = |run: &str| format!("{TRAIN}-{run} --set batch.micro=1 --set train.steps=2");
    let job = |run: &str, gpus: [&str; 2]| {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let ranks = [0, 1].map(|rank| {
            let mut command = project.gpu_command(&line(run));
            command.envs([
                ("WORLD_SIZE", "2"),
                ("LOCAL_WORLD_SIZE", "2"),
                ("MASTER_ADDR", "127.0.0.1"),
            ]);
            command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
            command.env("MASTER_PORT", port.to_string()).env("CUDA_VISIBLE_DEVICES", gpus[rank]);
            command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        });
        ranks
            .map(|rank| String::from_utf8(rank.wait_with_output().unwrap().stderr).unwrap())
            .concat()
    };
    let stderr = job("shared", ["1", "1"]);
    assert!(stderr.contains("ranks 0 and 1 would train on the same GPU"), "{stderr}");
    let stderr = job("own", ["0", "1"]);
    assert!(stderr.contains("devices: 2 (Stand-in GPU)"), "{stderr}");
    project.succeed(&format!("{} --device cpu --devices 2", line("cpu")));
    assert_close(&project.losses("run-own"), &project.losses("run-cpu"));
}

#[test]
fn nccl_takes_its_memory_before_the_trial() {
    let (project, line) = (Project::new(), format!("{TRAIN} --devices 2 --set batch.micro=1"));
    // The fake NCCL takes 128 of the GPU's 200 MiB. The step would fit in 200 MiB, but not in what is left.
    let line = format!("{line} --set audio.chunk_size=262112");
    let outcome = project.on_gpu(&line, &[("STAND_IN_MEMORY_MIB", "200")]);
    outcome.is_refusal(&["the run does not fit in memory"]);
}

#[test]
fn every_recipe_is_refused_if_it_does_not_fit_and_is_told_what_does() {
    let vocoder = voice::project();
    vocoder.succeed("store clips --encoder encoder --layer 2 --out store --device cpu");
    let recipes = [
        (Project::new(), "tiny.yaml --model mdx23c --data train --set batch.global=8", 8),
        (
            speech::project(),
            "speech.toml --data clips --set model.depth=4 --set batch.frames=600 --set batch.passes=1",
            8,
        ),
        (vocoder, "vocoder.toml --data store --set batch.global=12", 12),
        (pretraining::project(), "frontend.cfg workers.cfg run.toml --data clips", 4),
    ];
    for (project, job, size) in recipes {
        let train = |run: &str, size: &str, more: &str| {
            let line = format!(
                "train {job} --out {run} --set train.steps=1 --set batch.micro={size} {more}"
            );
            project.on_gpu(&line, &[("STAND_IN_COUNTS", &format!("{run}.json"))])
        };
        // The first run caches the GPU self-check, whose memory would otherwise count in the second run's peak.
        let size = size.to_string();
        train("first", &size, "").success();
        train("whole", &size, "").success();
        let counts = fs::read(project.path("whole.json")).unwrap();
        let counts: serde_json::Value = serde_json::from_slice(&counts).unwrap();
        let tensors = counts["peak_bytes"].as_f64().unwrap() - f64::from(4 << 20);
        let limit = format!("--set runtime.memory_gb={}", 0.8e-9 * tensors);

        let refusal = train("refused", &size, &limit);
        refusal.is_refusal(&["the run does not fit in memory", "--set batch.micro="]);
        let (_, advice) = refusal.stderr.split_once("--set batch.micro=").unwrap();
        train("lowered", advice.split(' ').next().unwrap(), &limit).success();
        train("auto", "auto", &limit).success();
    }
}
