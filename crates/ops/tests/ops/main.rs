//! Tests of the tape, and of every op against finite differences and its plain definition.

mod adam;
mod bf16_cases;
mod cases;
mod check;
mod gpu;
mod layer_cases;
mod loss_cases;
mod neighbors;
mod packed;
mod parameters;
mod precision;
mod recomputing;
mod sequence_cases;
mod tape;
mod update;
mod values;
