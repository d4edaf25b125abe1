//! Each way in which a job could hang ends it instead, naming the rank.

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

use crate::job::{Ending, on_ranks, run};

/// Three ranks go to a barrier at step 4, but rank 1 does something else first.
fn with_rank_1(
    settings: Settings,
    stray: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Ending {
    run(settings, |world| {
        world.announce(4, "loading");
        if world.rank() == 1 {
            stray(world)?;
        }
        Ok(world.barrier()?)
    })
}

pub(crate) fn for_ever() -> Result<(), Failure> {
    loop {
        thread::sleep(Duration::from_secs(3600));
    }
}

/// The signal may go to another thread first, so this one must not run on.
pub(crate) fn receive(signal: Signal) -> Result<(), Failure> {
    kill_process(getpid(), signal)?;
    for_ever()
}

#[test]
fn a_killed_rank() {
    let ending = with_rank_1(on_ranks(3), |_| receive(Signal::KILL));
    ending.is_error(&["rank 1: died", "SIGKILL", "while loading at step 4"]);
}

#[test]
fn a_frozen_rank() {
    let mut settings = on_ranks(3);
    settings.timeout = 3.0;
    let ending = with_rank_1(settings, |_| receive(Signal::STOP));
    ending.is_error(&[
        "rank 1 is frozen",
        "dist.timeout",
        "rank 2: waiting in a barrier at step 4",
    ]);
}

#[test]
fn a_stalled_rank() {
    let mut settings = on_ranks(3);
    (settings.stall_warning, settings.stall_timeout) = (1.0, 3.0);
    let ending = with_rank_1(settings, |world| {
        world.announce_background(Arc::new(|| "reading a.wav".to_owned()));
        for_ever()
    });
    ending.is_error(&["rank 1 made no progress", "rank 1: loading at step 4, reading a.wav"]);
    assert!(ending.stderr.contains("rank 1 has made no progress"), "{}", ending.stderr);
}

#[test]
fn a_stalled_world_of_one() {
    let mut settings = on_ranks(1);
    (settings.stall_warning, settings.stall_timeout) = (1.0, 2.0);
    let ending = run(settings, |world| {
        world.announce(4, "saving");
        for_ever()
    });
    ending.is_error(&["rank 0 made no progress", "saving at step 4"]);
    assert!(ending.stderr.contains("rank 0 has made no progress"), "{}", ending.stderr);
}

#[test]
fn a_frozen_supervisor() {
    let mut settings = on_ranks(2);
    settings.timeout = 2.0;
    let ending = run(settings, |world| {
        if world.rank() == 0 {
            // It thaws once this rank has ended itself, and so closed the pipe.
            let script = format!("kill -STOP {0}; cat; kill -CONT {0}", parent_id());
            let mut shell = Command::new("sh");
            std::mem::forget(shell.args(["-c", &script]).stdin(Stdio::piped()).spawn()?);
        }
        for_ever()
    });
    assert!(ending.stderr.contains("the supervisor is frozen"), "{}", ending.stderr);
    assert!(!ending.has_succeeded);
}

#[test]
fn a_signal_to_the_supervisor_reaches_every_rank() {
    let ending = run(on_ranks(2), |world| {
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
    assert_eq!(ending.error.as_deref(), Some("heard SIGUSR1"));
}

#[test]
fn a_signal_that_no_rank_listens_for_ends_the_job() {
    let ending = with_rank_1(on_ranks(2), |_| {
        kill_process(getppid().unwrap(), Signal::TERM)?;
        for_ever()
    });
    assert_eq!(ending.error.as_deref(), Some("ended by SIGTERM"));
}

#[test]
fn a_killed_supervisor() {
    let ending = with_rank_1(on_ranks(3), |_| {
        kill_process(getppid().unwrap(), Signal::KILL)?;
        for_ever()
    });
    assert!(!ending.has_succeeded);
}

#[test]
fn a_counter_that_advances_on_rank_0_only() {
    let ending = run(on_ranks(2), |world| {
        world.announce(u64::from(world.rank() == 0), "updating");
        Ok(world.barrier()?)
    });
    ending.is_error(&["rank 0 is in a barrier at step 1, but rank 1 is in a barrier at step 0"]);
}

#[test]
fn different_operations() {
    let ending = with_rank_1(on_ranks(3), |world| Ok(world.all_gather(&[]).map(drop)?));
    ending.is_error(&[
        "out of step",
        "rank 1 is in an all-gather at step 4",
        "in a barrier at step 4",
    ]);
}

#[test]
fn different_sizes() {
    let ending = run(on_ranks(2), |world| {
        Ok(world.all_reduce(&mut [Tensor::zeros(10 + world.rank(), DType::F32, &Device::Cpu)?])?)
    });
    ending.is_error(&["rank 0 is in an all-reduce of [10]", "rank 1 is in an all-reduce of [11]"]);
}

#[test]
fn a_rank_that_returns_early() {
    let ending =
        run(on_ranks(2), |world| if world.rank() == 0 { Ok(world.barrier()?) } else { Ok(()) });
    ending.is_error(&["rank 1 is in the end of the job"]);
}

#[test]
fn a_rank_that_panics() {
    with_rank_1(on_ranks(3), |_| panic!("no {}", "luck")).is_error(&["rank 1: panicked: no luck"]);
}

#[test]
fn a_rank_that_fails_while_another_is_stuck() {
    let ending =
        run(
            on_ranks(2),
            |world| if world.rank() == 0 { for_ever() } else { Err(Failure::new("no disk")) },
        );
    assert_eq!(ending.error.as_deref(), Some("rank 1: no disk"));
}

#[test]
fn a_warning_from_several_ranks_is_shown_once_with_its_rank() {
    let ending = run(on_ranks(3), |world| {
        assert!(
            relay_message(Level::WARN, "common")
                && relay_message(Level::WARN, &format!("own {}", world.rank()))
        );
        assert_eq!(relay_message(Level::INFO, "news"), world.rank() != 0);
        Ok(())
    });
    assert!(ending.has_succeeded && ending.stderr.contains("rank 2: own 2"), "{}", ending.stderr);
    assert_eq!(ending.stderr.matches(": common").count(), 1, "{}", ending.stderr);
}
