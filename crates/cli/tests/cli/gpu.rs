//! Asking for a GPU where there is none, and runs that move between devices.

use std::{env, path::Path};

use crate::project::{Project, TRAIN};

/// `.ci/cuda` runs it with the feature, without a driver and with the double of one.
#[test]
fn a_missing_gpu_is_named_and_the_cpu_is_the_default() {
    let double = env::var_os("DOUBLE_LIBRARIES");
    let missing = match (cfg!(feature = "cuda"), &double) {
        (false, _) => "built without CUDA",
        (true, Some(_)) => "there is no card",
        (true, None) if Path::new("/proc/driver/nvidia").exists() => "there is no card",
        (true, None) => "no working NVIDIA driver",
    };
    let project = Project::new();
    let run = |line: &str| {
        let mut command = project.command(line);
        command
            .env("CUDA_VISIBLE_DEVICES", "")
            .envs(double.iter().map(|it| ("LD_LIBRARY_PATH", it)));
        let output = command.output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    };
    let is_refused = |line: &str| {
        let (status, stderr) = run(&format!("{line} --device cuda"));
        assert_eq!(status, Some(2), "{line}: {stderr}");
        assert!(stderr.contains(missing) && stderr.contains("--device cpu"), "{line}: {stderr}");
    };
    is_refused(TRAIN);
    is_refused(&format!("{TRAIN} --devices 2 --set batch.micro=1"));
    assert!(!project.path("run").exists());

    let (status, stderr) = run(TRAIN);
    assert_eq!((status, stderr.contains(missing)), (Some(0), cfg!(feature = "cuda")), "{stderr}");
    is_refused("validate run --valid valid");
    is_refused("separate run valid/three/low.wav --out stems");
    let (status, stderr) = run("validate run --valid valid --force_cpu");
    assert_eq!((status, stderr.contains(missing)), (Some(0), false), "{stderr}");
}

#[test]
fn a_checkpoint_does_not_depend_on_the_device_that_wrote_it() {
    let project = Project::new();
    let train = |run: &str, steps: u32, device: &str| {
        let line = format!("{TRAIN}-{run} --set train.steps={steps} --set ema.decay=0.9 {device}");
        let output =
            project.command(&line).env("PATH", env::var_os("PATH").unwrap()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let (cpu, gpu) =
        ("--device cpu", "--device cpu --set runtime.kernels=simulated --set runtime.cards=3");
    for (run, first, second) in [("cpu", cpu, cpu), ("from-gpu", gpu, cpu), ("to-gpu", cpu, gpu)] {
        train(run, 3, first);
        train(run, 6, second);
    }

    let losses =
        |run| Vec::from_iter(project.log(run).iter().filter_map(|line| line["loss"].as_f64()));
    let expected = losses("run-cpu");
    for found in ["run-from-gpu", "run-to-gpu"].map(losses) {
        assert!(found.len() == 6 && found != expected, "the other kernels must have run");
        assert!(found.iter().zip(&expected).all(|(a, b)| (a / b - 1.0).abs() < 1e-4), "{found:?}");
    }
    let [of_cpu, of_gpu] =
        ["cpu", "to-gpu"].map(|run| project.files(&format!("run-{run}/checkpoints/step-6")));
    assert!(of_cpu.keys().eq(of_gpu.keys()));
    for name in of_cpu.keys().filter(|name| name.ends_with(".safetensors")) {
        let header = |bytes: &[u8]| {
            bytes[..8 + usize::from_le_bytes(bytes[..8].try_into().unwrap())].to_vec()
        };
        assert_eq!(header(&of_cpu[name]), header(&of_gpu[name]), "{name}");
    }
    let config = String::from_utf8_lossy(&of_gpu["config.toml"]);
    assert!(!config.contains("\ndevice =") && !config.contains("cards = [3]"), "{config}");
}
