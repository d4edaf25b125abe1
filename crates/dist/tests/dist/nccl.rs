//! Tests the NCCL back end on fake NVIDIA libraries (the stand-ins), which `.ci/cuda` puts on the library path.
//!
//! The stand-ins reject calls in an order that NCCL forbids, and log all other calls.

use candle_core::{Device, Tensor};
use consort_dist::{Collective, Failure, Owned, Ready, Settings, SumOrder};

use crate::{
    job::{Outcome, Test, on_ranks},
    suite::suite_on,
};

/// How the stand-in logs a group of transfers. An all-reduce on two ranks has two: a sum and a gather.
const T: &str = "transfer";

/// Runs `job` on stand-in GPUs. `fault` names the failure that the NCCL stand-in injects on rank 1.
fn run(
    settings: Settings,
    fault: &str,
    job: impl FnOnce(&dyn Collective, &Device) -> Result<(), Failure>,
) -> Outcome {
    let test = Test::begin(&settings, |world| job(world, &Device::new_cuda(world.local_rank())?));
    let (mut command, folder) = (test.command(&[]), tempfile::tempdir().unwrap());
    command.env("STAND_IN_FAULT", format!("nccl-{fault}")).env("TMPDIR", folder.path());
    command.envs([("STAND_IN_GPUS", "3"), ("NCCL_DEBUG", "INFO")]);
    let result = test.end(vec![command.spawn().unwrap()], settings.devices);
    assert!(!result.stderr.contains("stand-in: "), "{}", result.stderr);
    result
}

fn sum_twice(world: &dyn Collective, device: &Device) -> Result<(), Failure> {
    for _ in 0..2 {
        let mut tensors = [Tensor::new(&[1f32, 2.0], device)?];
        world.all_reduce(&mut tensors)?;
        assert_eq!(tensors[0].to_vec1::<f32>()?, [2.0, 4.0]);
    }
    Ok(())
}

fn sum_buckets(
    world: &dyn Collective,
    ready: Ready,
    tensor: Tensor,
    count: usize,
) -> Result<(), Failure> {
    let (device, shape) = (tensor.device().clone(), tensor.shape().clone());
    let mut buckets =
        std::iter::repeat_n((ready, vec![Owned { owner: 0, shape, values: vec![tensor] }]), count);
    Ok(world.reduce_scatter(&SumOrder::new([1, 1]), &device, &mut buckets).map(drop)?)
}

#[track_caller]
fn assert_calls(result: &Outcome, rank: usize, expected: &[&str]) {
    let prefix = format!("NCCL INFO rank {rank}: ");
    let calls = Vec::from_iter(result.stderr.lines().filter_map(|line| line.strip_prefix(&prefix)));
    assert_eq!(calls, expected, "{}", result.stderr);
}

#[test]
fn three_ranks_pass_the_suite() {
    let result = run(on_ranks(3), "", suite_on);
    result.expect_ok();
    assert!(result.stderr.contains("rank 2: transfer"), "{}", result.stderr);
}

#[test]
fn one_communicator_serves_the_job_and_is_destroyed_in_order() {
    let result = run(on_ranks(2), "", sum_twice);
    result.expect_ok();
    for rank in 0..2 {
        assert_calls(&result, rank, &["init", T, T, T, T, "finalize", "destroy"]);
    }
}

/// The stand-ins run a kernel only when something waits for it, so waiting for the invalid `index_select` would fail.
#[test]
fn a_sum_does_not_wait_for_work_that_was_queued_after_its_tensors() {
    let result = run(on_ranks(2), "", |world, device| {
        // Create the communicator first, since doing so may wait for all work on the GPU.
        sum_twice(world, device)?;
        let tensor = (Tensor::new(&[1f32, 2.0], device)? * 2.0)?;
        let ready = Ready::now(device)?;
        tensor.index_select(&Tensor::new(&[9u32], device)?, 0)?;
        sum_buckets(world, ready, tensor, 1)
    });
    result.expect_ok();
    assert_calls(&result, 0, &["init", T, T, T, T, T, "finalize", "destroy"]);
}

#[test]
fn a_bucket_is_queued_while_the_one_before_is_under_way() {
    let mut settings = on_ranks(2);
    settings.timeout = 2.0;
    let result = run(settings, "hang", |world, device| {
        sum_buckets(world, Ready::default(), Tensor::new(&[1f32], device)?, 3)
    });
    result.expect_err(&["hung for 2 s (dist.timeout)"]);
    assert_calls(&result, 0, &["init", T, T, T, "abort"]);
}

#[test]
fn a_start_that_fails_is_aborted() {
    let result = run(on_ranks(2), "init", sum_twice);
    result.expect_err(&["rank 1 cannot", "ncclCommInitRankConfig failed: unhandled system error"]);
    assert_calls(&result, 1, &["init", "abort"]);
}

#[test]
fn a_call_that_is_refused_is_aborted() {
    let result = run(on_ranks(2), "call", sum_twice);
    result.expect_err(&["rank 1 cannot", "ncclSend or ncclRecv failed: invalid argument"]);
    assert_calls(&result, 1, &["init", T, "abort"]);
}

#[test]
fn an_error_that_comes_later_is_aborted() {
    let result = run(on_ranks(2), "later", sum_twice);
    result.expect_err(&["rank 1 cannot", "ncclSend or ncclRecv failed: remote process exited"]);
    assert_calls(&result, 1, &["init", T, "abort"]);
}

#[test]
fn a_sum_that_never_ends_is_aborted_on_every_rank() {
    let mut settings = on_ranks(2);
    settings.timeout = 2.0;
    let result = run(settings, "hang", sum_twice);
    result.expect_err(&["hung for 2 s (dist.timeout)"]);
    assert_calls(&result, 0, &["init", T, "abort"]);
    assert_calls(&result, 1, &["init", T, "abort"]);
}

#[test]
fn a_rank_whose_tensors_are_not_on_its_gpu_is_out_of_sync() {
    let result = run(on_ranks(2), "", |world, gpu| {
        sum_twice(world, if world.rank() == 0 { gpu } else { &Device::Cpu })
    });
    result.expect_err(&["rank 0 is in a sum of 2 elements on its GPU"]);
}
