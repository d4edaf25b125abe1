//! Tests of the loop and its pieces, on a small regression task.

mod checkpoints;
mod faults;
mod ranks;
mod regression;
mod reports;
mod schedules;
mod steps;
