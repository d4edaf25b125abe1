//! Tests that each way a job could hang stops it instead, with an error that names the rank.

use std::{
    os::unix::process::parent_id,
    process::{Command, Stdio},
    sync::Arc,
    thread,
    time::Duration,
};

use candle_core::{DType, Device, Tensor};
use consort_dist::{Collective, Failure, Settings, StopSignals, relay_message};
use rustix::process::{Signal, getpid, getppid, kill_process};
use tracing::Level;

use crate::job::{Outcome, on_ranks, run};

/// All ranks head for a barrier at step 4, but rank 1 runs `misbehave` first.
fn with_rank_1(
    settings: Settings,
    misbehave: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Outcome {
    run(settings, |world| {
        world.announce(4, "loading");
        if world.rank() == 1 {
            misbehave(world)?;
        }
        Ok(world.barrier()?)
    })
}

pub(crate) fn hang() -> Result<(), Failure> {
    loop {
        thread::sleep(Duration::from_secs(3600));
    }
}

/// Sends `signal` to this process, then blocks forever, since the signal may take effect only after `kill` returns.
pub(crate) fn raise(signal: Signal) -> Result<(), Failure> {
    kill_process(getpid(), signal)?;
    hang()
}

#[test]
fn a_killed_rank() {
    let result = with_rank_1(on_ranks(3), |_| raise(Signal::KILL));
    result.expect_err(&["rank 1: died", "SIGKILL", "while loading at step 4"]);
}

#[test]
fn a_frozen_rank() {
    let mut settings = on_ranks(3);
    settings.timeout = 3.0;
    let result = with_rank_1(settings, |_| raise(Signal::STOP));
    result.expect_err(&[
        "rank 1 is frozen",
        "dist.timeout",
        "rank 2: waiting in a barrier at step 4",
    ]);
}

#[test]
fn a_stalled_rank() {
    let mut settings = on_ranks(3);
    (settings.stall_warning, settings.stall_timeout) = (1.0, 3.0);
    let result = with_rank_1(settings, |world| {
        world.announce_background(Arc::new(|| "reading a.wav".to_owned()));
        hang()
    });
    result.expect_err(&["rank 1 made no progress", "rank 1: loading at step 4, reading a.wav"]);
    assert!(result.stderr.contains("rank 1 has made no progress"), "{}", result.stderr);
}

#[test]
fn a_stalled_world_of_one() {
    let mut settings = on_ranks(1);
    (settings.stall_warning, settings.stall_timeout) = (1.0, 2.0);
    let result = run(settings, |world| {
        world.announce(4, "saving");
        hang()
    });
    result.expect_err(&["rank 0 made no progress", "saving at step 4"]);
    assert!(result.stderr.contains("rank 0 has made no progress"), "{}", result.stderr);
}

#[test]
fn a_frozen_supervisor() {
    let mut settings = on_ranks(2);
    settings.timeout = 2.0;
    let result = run(settings, |world| {
        if world.rank() == 0 {
            // Freeze the supervisor. `cat` ends when this rank exits, and the shell then resumes the supervisor.
            let script = format!("kill -STOP {0}; cat; kill -CONT {0}", parent_id());
            let mut shell = Command::new("sh");
            std::mem::forget(shell.args(["-c", &script]).stdin(Stdio::piped()).spawn()?);
        }
        hang()
    });
    assert!(result.stderr.contains("the supervisor is frozen"), "{}", result.stderr);
    assert!(!result.has_succeeded);
}

#[test]
fn a_signal_to_the_supervisor_reaches_every_rank() {
    let result = run(on_ranks(2), |world| {
        let signals = StopSignals::catch();
        world.barrier()?;
        if world.rank() == 0 {
            kill_process(getppid().unwrap(), Signal::USR1)?;
        }
        while signals.received().is_none() {
            thread::sleep(Duration::from_millis(10));
        }
        Err(Failure::new(format!("heard {}", signals.received().unwrap())))
    });
    assert_eq!(result.error.as_deref(), Some("heard SIGUSR1"));
}

#[test]
fn a_signal_that_no_rank_listens_for_ends_the_job() {
    let result = with_rank_1(on_ranks(2), |_| {
        kill_process(getppid().unwrap(), Signal::TERM)?;
        hang()
    });
    assert_eq!(result.error.as_deref(), Some("ended by SIGTERM"));
}

#[test]
fn a_killed_supervisor() {
    let result = with_rank_1(on_ranks(3), |_| {
        kill_process(getppid().unwrap(), Signal::KILL)?;
        hang()
    });
    assert!(!result.has_succeeded);
}

#[test]
fn a_counter_that_advances_on_rank_0_only() {
    let result = run(on_ranks(2), |world| {
        world.announce(u64::from(world.rank() == 0), "updating");
        Ok(world.barrier()?)
    });
    result.expect_err(&["rank 0 is in a barrier at step 1, but rank 1 is in a barrier at step 0"]);
}

#[test]
fn different_operations() {
    let result = with_rank_1(on_ranks(3), |world| Ok(world.all_gather(&[]).map(drop)?));
    result.expect_err(&[
        "out of sync",
        "rank 1 is in an all-gather at step 4",
        "in a barrier at step 4",
    ]);
}

#[test]
fn different_sizes() {
    let result = run(on_ranks(2), |world| {
        Ok(world.all_reduce(&mut [Tensor::zeros(10 + world.rank(), DType::F32, &Device::Cpu)?])?)
    });
    result.expect_err(&["rank 0 is in a sum of 10 elements", "rank 1 is in a sum of 11 elements"]);
}

#[test]
fn a_rank_that_returns_early() {
    let result =
        run(on_ranks(2), |world| if world.rank() == 0 { Ok(world.barrier()?) } else { Ok(()) });
    result.expect_err(&["rank 1 is in the job's final barrier"]);
}

#[test]
fn a_rank_that_panics() {
    with_rank_1(on_ranks(3), |_| panic!("no {}", "luck"))
        .expect_err(&["rank 1: panicked: no luck"]);
}

#[test]
fn a_rank_that_fails_while_another_is_stuck() {
    let result =
        run(
            on_ranks(2),
            |world| if world.rank() == 0 { hang() } else { Err(Failure::new("no disk")) },
        );
    assert_eq!(result.error.as_deref(), Some("rank 1: no disk"));
}

#[test]
fn a_warning_from_several_ranks_is_shown_once_with_its_rank() {
    let result = run(on_ranks(3), |world| {
        assert!(
            relay_message(Level::WARN, "common")
                && relay_message(Level::WARN, &format!("own {}", world.rank()))
        );
        assert_eq!(relay_message(Level::INFO, "news"), world.rank() != 0);
        Ok(())
    });
    assert!(result.has_succeeded && result.stderr.contains("rank 2: own 2"), "{}", result.stderr);
    assert_eq!(result.stderr.matches(": common").count(), 1, "{}", result.stderr);
}
