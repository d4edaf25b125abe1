//! Tests on real processes. Each test re-executes itself to create its ranks or their supervisor.
#![cfg(target_os = "linux")]

mod collectives;
mod job;
mod launchers;
mod liveness;
#[cfg(feature = "cuda")]
mod nccl;
mod restarts;
mod suite;
