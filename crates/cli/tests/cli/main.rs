//! End-to-end tests that run the `consort` binary.

mod augment;
mod bad_input;
mod commands;
mod demucs;
#[cfg(unix)]
mod devices;
mod doctor;
mod downloads;
mod export;
mod families;
mod fine_tuning;
mod gpu;
mod interruptions;
mod layouts;
mod loading;
mod masked_loss;
mod msst;
mod outputs;
#[cfg(unix)]
mod performance;
mod pipes;
mod pretraining;
mod project;
mod recognition;
mod released;
mod report;
mod resuming;
mod separating;
mod server;
mod speaking;
mod speech;
mod stems;
mod stores;
mod voice;
