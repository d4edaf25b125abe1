//! Fitting a run onto a card. A pass that is too large only fails there, so whole ones are tried.

use consort_data::LoaderOptions;
use consort_ops::gpu;
use consort_train::rehearse;

use super::{Judgement, USABLE, batch};
use crate::{
    Error, Result,
    memory::{MIB, card_room_mib},
    separation::task::Separation,
};

/// This rank's largest micro-batch in `room` MiB, or why it has none.
pub(super) fn largest_micro(
    task: &Separation,
    may_shrink: bool,
    room: f64,
    ranks: usize,
) -> Result<Judgement> {
    let batch = &task.model.config().batch;
    let (largest, needed) =
        search(batch.micro_size(), room, |micro| needed_mib(task, micro, ranks))?;
    Ok(match (may_shrink, largest) {
        (true, 1..) => Ok(largest),
        _ if needed <= room => Ok(batch.micro_size()),
        _ => Err(format!("the run does not fit in memory: {}", ways_out(task, largest, room))),
    })
}

/// What to tell of a run whose card has run out, once the run has let go of its memory.
pub(in crate::separation) fn out_of_memory(task: &Separation, ranks: usize) -> Error {
    let (config, micro) = (task.model.config(), task.model.config().batch.micro_size());
    let room = card_room_mib(&config.runtime, task.model.device()).unwrap_or(0.0);
    let advice = match search(micro, room, |micro| needed_mib(task, micro, ranks)) {
        Ok((largest, _)) if largest < micro => ways_out(task, largest, room),
        Ok(_) => format!(
            "batch.micro = {micro} fits now, so another program took the memory for a while, or \
             validation needs a smaller inference.batch_size"
        ),
        Err(error) => format!("lower batch.micro; how far could not be measured ({error})"),
    };
    Error::Failed(format!(
        "the card ran out of memory, and the last checkpoint is intact: {advice}"
    ))
}

fn ways_out(task: &Separation, largest: usize, room: f64) -> String {
    let batch = &task.model.config().batch;
    let ways = [
        (largest > 0, format!("--set batch.micro={largest}, for the same steps in more passes")),
        (
            !batch.recompute,
            "--set batch.recompute=true, which keeps far less and runs each block twice".into(),
        ),
        (largest == 0, "a shorter audio.chunk_size, a smaller model, or train.freeze".into()),
    ];
    let ways = Vec::from_iter(ways.into_iter().filter(|way| way.0).map(|way| way.1)).join("\n  ");
    let micro = batch.micro_size();
    format!(
        "batch.micro = {micro} needs more than the {room:.0} MiB that it can have. Ways out:\n  {ways}"
    )
}

/// The largest micro-batch up to `full` that fits with room to spare, or 0, and what `full` needs.
fn search(
    full: usize,
    room: f64,
    mut needed: impl FnMut(usize) -> Result<f64>,
) -> Result<(usize, f64)> {
    let of_full = needed(full)?;
    let (mut fitting, mut too_large) = (if of_full <= USABLE * room { full } else { 0 }, full);
    while fitting + 1 < too_large {
        let micro = fitting.midpoint(too_large);
        *if needed(micro)? <= USABLE * room { &mut fitting } else { &mut too_large } = micro;
    }
    Ok((fitting, of_full))
}

/// What a run with such passes needs; infinite if one pass alone does not fit.
fn needed_mib(task: &Separation, micro: usize, ranks: usize) -> Result<f64> {
    let config = task.model.config();
    let peak = || gpu::memory(task.model.device()).map_or(0, |memory| memory.peak);
    let trial =
        || Ok(rehearse(task, &config.trainer, &batch(task, micro, config.audio.chunk_size)?)?);
    peak();
    let (footprint, peak): (Result<_>, _) = (trial(), peak());
    let footprint = match footprint {
        Err(error) if gpu::is_out_of_memory(&error) => return Ok(f64::INFINITY),
        outcome => outcome?,
    };
    let planes = (1 + config.targets().len()) * config.audio.channels;
    let step =
        config.batch.global.div_ceil(ranks) * planes * config.audio.chunk_size * size_of::<f32>();
    let loaded = (LoaderOptions::default().prefetch_steps + 1) * step;
    Ok((peak + footprint.gradient_bytes + footprint.state_bytes + loaded) as f64 / MIB)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_the_largest_pass_that_leaves_room_in_few_trials() {
        for (full, room) in
            [1, 2, 7, 64].into_iter().flat_map(|it| (1..90).map(move |room| (it, room)))
        {
            let (room, mut trials) = (100.0 * f64::from(room), 0);
            let needed = |micro: usize| 250.0 + 100.0 * micro as f64;
            let found = search(full, room, |micro| {
                trials += 1;
                Ok(if needed(micro) > room { f64::INFINITY } else { needed(micro) })
            });
            let expected = (1..=full).rfind(|&micro| needed(micro) <= USABLE * room).unwrap_or(0);
            assert_eq!(found.unwrap().0, expected, "{full} in {room}");
            assert!(trials <= if expected == full { 1 } else { 7 });
        }
    }
}
