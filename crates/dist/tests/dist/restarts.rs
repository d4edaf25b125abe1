//! Tests that a supervisor with `dist.restarts` starts the job again, and when it gives up.

use std::{env, fs, path::Path};

use consort_dist::{Collective, Failure};
use rustix::process::Signal;

use crate::{
    job::{FOLDER_VARIABLE, Outcome, on_ranks, run},
    liveness::raise,
};

/// Runs `job` with the number of its attempt, from 1. Returns the outcome and the number of attempts.
fn attempts(
    [devices, restarts]: [usize; 2],
    job: impl FnOnce(&dyn Collective, u64) -> Result<(), Failure>,
) -> (Outcome, usize) {
    let mut settings = on_ranks(devices);
    (settings.restarts, settings.timeout) = (restarts, 3.0);
    let outcome = run(settings, |world| {
        let counter = Path::new(&env::var(FOLDER_VARIABLE)?).join("attempts");
        let attempt = fs::read(&counter).map_or(1, |marks| marks.len() + 1);
        world.barrier()?;
        if world.rank() == 0 {
            fs::write(counter, vec![0; attempt])?;
            tracing::info!("an attempt begins");
        }
        world.barrier()?;
        job(world, attempt as u64)?;
        Ok(world.barrier()?)
    });
    let count = outcome.stderr.matches("an attempt begins").count();
    (outcome, count)
}

#[test]
fn a_job_outlives_a_kill_a_freeze_and_an_error() {
    let (outcome, count) = attempts([3, 3], |world, attempt| {
        world.announce(attempt, "training");
        match (attempt, world.rank()) {
            (1, 0) => raise(Signal::KILL),
            (2, 2) => raise(Signal::STOP),
            (3, 1) => Err(Failure::new("an ECC error")),
            _ => Ok(()),
        }
    });
    outcome.expect_ok();
    assert_eq!(count, 4);
    for text in ["rank 0: died", "rank 2 is frozen", "rank 1: an ECC error", "(3 of 3 restarts)"] {
        assert!(outcome.stderr.contains(text), "{}", outcome.stderr);
    }
}

#[test]
fn a_single_rank_is_restarted_until_the_restarts_are_used_up() {
    let (outcome, count) = attempts([1, 2], |world, attempt| {
        world.announce(attempt, "training");
        raise(Signal::KILL)
    });
    outcome.expect_err(&["at step 3", "not restarted", "dist.restarts = 2"]);
    assert_eq!(count, 3);
}

#[test]
fn a_failure_that_repeats_at_one_step_ends_the_job() {
    let (outcome, count) = attempts([2, 9], |world, _| {
        world.announce(7, "training");
        if world.rank() == 1 { Err(Failure::new("a bug")) } else { Ok(()) }
    });
    outcome.expect_err(&["rank 1: a bug", "2 times in a row at step 7"]);
    assert_eq!(count, 2);
}

#[test]
fn a_kill_at_one_step_gets_one_more_try() {
    let (outcome, _) = attempts([2, 9], |world, _| {
        world.announce(7, "training");
        if world.rank() == 1 { raise(Signal::KILL) } else { Ok(()) }
    });
    outcome.expect_err(&["SIGKILL", "3 times in a row at step 7"]);
}

#[test]
fn a_failure_that_all_ranks_share_is_final() {
    let (outcome, count) = attempts([2, 9], |_, _| Err(Failure::new("diverged")));
    assert_eq!((outcome.error.as_deref(), count), (Some("diverged"), 1));
}

#[test]
fn bad_input_is_final() {
    let (outcome, count) = attempts([2, 9], |world, _| {
        let mut failure = Failure::new("a.wav is damaged");
        failure.is_bad_input = true;
        if world.rank() == 1 { Err(failure) } else { Ok(()) }
    });
    assert_eq!((outcome.error.as_deref(), count), (Some("rank 1: a.wav is damaged"), 1));
}

#[test]
fn the_other_ranks_keep_their_gpus_when_one_is_gone() {
    let (outcome, count) = attempts([3, 1], |world, attempt| {
        let id = u128::MAX - world.local_rank() as u128;
        assert_eq!(world.former_gpu(), (attempt > 1).then_some(id));
        assert_eq!(world.world_size(), if attempt < 3 { 3 } else { 2 });
        let is_lost = world.local_rank() == 1;
        world.announce_gpu(Some(id).filter(|_| attempt == 1 || !is_lost));
        if is_lost { Err(Failure::new("no GPU")) } else { Ok(()) }
    });
    outcome.expect_ok();
    assert!(count == 3 && outcome.stderr.contains("2 of 3 GPUs"), "{}", outcome.stderr);
}
