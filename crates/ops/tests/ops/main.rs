//! Tests of the tape, and of every op against finite differences and its plain definition.

mod adam;
mod cases;
mod check;
mod parameters;
mod tape;
mod update;
mod values;
