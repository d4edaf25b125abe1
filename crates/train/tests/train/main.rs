//! Tests of the loop and its pieces, on a small regression task.

mod checkpoints;
mod control;
mod counterparts;
mod gradients;
mod non_finite;
mod optimizers;
mod ranks;
mod regression;
mod reports;
mod schedules;
mod seeded;
mod sharding;
mod steps;
