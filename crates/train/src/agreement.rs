//! Checks that all ranks have the same settings and weights.

use candle_core::DType;
use consort_dist::Collective;
use consort_ops::Parameters;
use xxhash_rust::xxh3::Xxh3;

use crate::{
    Error, Result,
    exchange::{combine, gather},
};

/// Compares `facts` (names and values) and a hash of every parameter with rank 0's. All ranks get the same error, which
/// names the first difference.
pub(crate) fn check(
    collective: &dyn Collective,
    step: u64,
    mut facts: Vec<(String, String)>,
    parameters: &Parameters,
) -> Result<()> {
    for parameter in parameters.iter() {
        let mut hasher = Xxh3::new();
        let values =
            parameter.var.detach().to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
        for piece in values.chunks(4096) {
            hasher.update(
                piece.iter().map(|value| value.to_le_bytes()).collect::<Vec<_>>().as_flattened(),
            );
        }
        facts
            .push((format!("the hash of {}", parameter.name), format!("{:016x}", hasher.digest())));
    }

    // Only a hash of the facts is sent, unless some rank's differs.
    let hash = xxhash_rust::xxh3::xxh3_64(format!("{facts:?}").as_bytes());
    let odd_rank =
        combine(collective, &hash, |hashes| hashes.iter().position(|hash| *hash != hashes[0]))?;
    let Some(rank) = odd_rank else { return Ok(()) };
    facts.retain(|_| [0, rank].contains(&collective.rank()));
    let ranks = gather(collective, &facts)?;
    let describe = |fact: Option<&(String, String)>| {
        fact.map_or("it is missing".to_owned(), |(name, value)| format!("{name} is {value}"))
    };
    let index =
        ranks[0].iter().zip(&ranks[rank]).take_while(|(first, second)| first == second).count();
    let [first, second] = [0, rank].map(|rank| describe(ranks[rank].get(index)));
    Err(Error::Disagreement {
        step,
        difference: format!("on rank 0 {first}, but on rank {rank} {second}"),
    })
}
