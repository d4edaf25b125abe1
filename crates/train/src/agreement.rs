//! Checking that the ranks still train one model.

use candle_core::DType;
use consort_dist::Collective;
use consort_ops::Parameters;
use xxhash_rust::xxh3::Xxh3;

use crate::{Error, Result, exchange::gather};

/// Compares `facts`, each a name and a value, and then every parameter, with rank 0's. All ranks
/// get the same error for the first that differs.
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

    let ranks = gather(collective, &facts)?;
    let describe = |fact: Option<&(String, String)>| {
        fact.map_or("nothing more".to_owned(), |(name, value)| format!("{name} is {value}"))
    };
    for (rank, other) in ranks.iter().enumerate().skip(1) {
        let pairs = (0..ranks[0].len().max(other.len()))
            .map(|index| [ranks[0].get(index), other.get(index)]);
        if let Some([first, own]) = pairs.into_iter().find(|[first, own]| first != own) {
            let difference =
                format!("on rank 0 {}, but on rank {rank} {}", describe(first), describe(own));
            return Err(Error::Disagreement { step, difference });
        }
    }
    Ok(())
}
