//! Tests on real processes. Each test runs itself again as the supervisor of its ranks.
#![cfg(target_os = "linux")]

mod collectives;
mod job;
mod liveness;
