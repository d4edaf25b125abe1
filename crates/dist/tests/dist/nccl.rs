//! The NCCL back end against the test double in `tests/double`, which `.ci/cuda` builds and links.
//!
//! The double refuses calls in an order that NCCL forbids, and logs the others. This shows the
//! calls and the handling of failures, and nothing about a real GPU.

use candle_core::{Device, Tensor};
use consort_dist::{Collective, Failure, Settings};

use crate::{
    job::{Ending, Test, on_ranks},
    suite::suite_on,
};

/// `fault` is what the double does to rank 1.
fn run(
    settings: Settings,
    fault: &str,
    job: impl FnOnce(&dyn Collective, &Device) -> Result<(), Failure>,
) -> Ending {
    let test = Test::begin(&settings, |world| job(world, &Device::new_cuda(world.local_rank())?));
    let shared = tempfile::tempdir().unwrap();
    let mut command = test.command(&[]);
    let supervisor = command.env("DOUBLE_FAULT", fault).env("DOUBLE_FOLDER", shared.path()).spawn();
    test.end(vec![supervisor.unwrap()], settings.devices)
}

fn sum_twice(world: &dyn Collective, device: &Device) -> Result<(), Failure> {
    for _ in 0..2 {
        let mut tensors = [Tensor::new(&[1f32, 2.0], device)?];
        world.all_reduce(&mut tensors)?;
        assert_eq!(tensors[0].to_vec1::<f32>()?, [2.0, 4.0]);
    }
    Ok(())
}

#[track_caller]
fn assert_calls(ending: &Ending, rank: usize, expected: &[&str]) {
    let prefix = format!("double {rank}: ");
    let calls = Vec::from_iter(ending.stderr.lines().filter_map(|line| line.strip_prefix(&prefix)));
    assert_eq!(calls, expected, "{}", ending.stderr);
}

#[test]
fn three_ranks_pass_the_suite() {
    let ending = run(on_ranks(3), "", suite_on);
    ending.is_success();
    assert!(ending.stderr.contains("double 2: sum"), "{}", ending.stderr);
}

#[test]
fn one_communicator_serves_the_job_and_is_destroyed_in_order() {
    let ending = run(on_ranks(2), "", sum_twice);
    ending.is_success();
    assert_calls(&ending, 0, &["id", "init", "sum", "sum", "finalize", "destroy"]);
    assert_calls(&ending, 1, &["init", "sum", "sum", "finalize", "destroy"]);
}

#[test]
fn a_start_that_fails_is_aborted() {
    let ending = run(on_ranks(2), "init", sum_twice);
    ending.is_error(&["rank 1 cannot", "ncclCommInitRankConfig failed: error 2 (made to fail)"]);
    assert_calls(&ending, 1, &["init", "abort"]);
}

#[test]
fn a_call_that_is_refused_is_aborted() {
    let ending = run(on_ranks(2), "call", sum_twice);
    ending.is_error(&["rank 1 cannot", "ncclAllReduce failed: error 4"]);
    assert_calls(&ending, 1, &["init", "sum", "abort"]);
}

#[test]
fn an_error_that_comes_later_is_aborted() {
    let ending = run(on_ranks(2), "later", sum_twice);
    ending.is_error(&["rank 1 cannot", "ncclAllReduce failed: error 6"]);
    assert_calls(&ending, 1, &["init", "sum", "abort"]);
}

#[test]
fn a_sum_that_never_ends_is_aborted_on_every_rank() {
    let mut settings = on_ranks(2);
    settings.timeout = 2.0;
    let ending = run(settings, "hang", sum_twice);
    ending.is_error(&["stood still for 2 s (dist.timeout)"]);
    assert_calls(&ending, 0, &["id", "init", "sum", "abort"]);
    assert_calls(&ending, 1, &["init", "sum", "abort"]);
}

#[test]
fn a_rank_whose_tensors_are_not_on_its_gpu_is_out_of_step() {
    let ending = run(on_ranks(2), "", |world, gpu| {
        sum_twice(world, if world.rank() == 0 { gpu } else { &Device::Cpu })
    });
    ending.is_error(&["rank 0 is in an all-reduce of [2] elements on its GPU"]);
}
