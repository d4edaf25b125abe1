//! Small typed messages between ranks.

use consort_dist::Collective;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Error, Result};

/// All-gathers a serialisable message: returns every rank's message, in rank order.
pub fn gather<T: Serialize + DeserializeOwned>(
    collective: &dyn Collective,
    message: &T,
) -> Result<Vec<T>> {
    let messages = collective.all_gather(&encode(collective, message)?)?;
    messages.iter().map(|bytes| decode(collective, bytes)).collect()
}

/// Calls `summarize` on rank 0 with every rank's message, and returns its result on every rank.
///
/// Use it for anything that happens at every step, since the traffic of [`gather`] grows with the square of the ranks.
pub(crate) fn combine<T: Serialize + DeserializeOwned, S: Serialize + DeserializeOwned>(
    collective: &dyn Collective,
    message: &T,
    mut summarize: impl FnMut(Vec<T>) -> S,
) -> Result<S> {
    let mut failure = None;
    let reply = collective.combine(&encode(collective, message)?, &mut |messages| {
        let messages: Result<_> = messages.iter().map(|bytes| decode(collective, bytes)).collect();
        let reply = messages.and_then(|messages| encode(collective, &summarize(messages)));
        reply.map_err(|error| failure = Some(error)).unwrap_or_default()
    })?;
    failure.map_or_else(|| decode(collective, &reply), Err)
}

/// Returns rank 0's message on every rank.
pub(crate) fn broadcast<T: Serialize + DeserializeOwned>(
    collective: &dyn Collective,
    message: &T,
) -> Result<T> {
    decode(collective, &collective.broadcast(0, &encode(collective, message)?)?)
}

fn encode(collective: &dyn Collective, message: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(message).map_err(|error| garbled(collective, error))
}

fn decode<T: DeserializeOwned>(collective: &dyn Collective, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| garbled(collective, error))
}

fn garbled(collective: &dyn Collective, error: serde_json::Error) -> Error {
    consort_dist::Error::Transport { rank: collective.rank(), cause: error.into() }.into()
}

/// A float that is serialised as its bits, since JSON has no NaN.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Float(u64);

impl Float {
    pub(crate) fn new(value: f64) -> Self {
        Self(value.to_bits())
    }

    pub(crate) fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

impl std::ops::AddAssign for Float {
    fn add_assign(&mut self, other: Self) {
        *self = Self::new(self.get() + other.get());
    }
}
