//! The examples run, and learn.

use std::process::Command;

use consort_train::CheckpointStore;

#[test]
fn the_denoiser_removes_most_of_the_noise_on_two_devices() {
    let run = tempfile::tempdir().unwrap();
    let output =
        Command::new(env!("CARGO_BIN_EXE_denoiser")).arg(run.path()).arg("2").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let last = CheckpointStore::of_run(run.path()).last().unwrap().unwrap();
    let (error, noise_power) = (last.progress().best.as_ref().unwrap().score, 1.0 / 3.0);
    assert!(error < noise_power / 4.0, "{error}");
}
