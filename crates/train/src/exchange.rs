//! Small typed messages between ranks.

use consort_dist::Collective;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Result;

/// Every rank's message, in the order of the ranks.
pub(crate) fn gather<T: Serialize + DeserializeOwned>(
    collective: &dyn Collective,
    message: &T,
) -> Result<Vec<T>> {
    let garbled = |error: serde_json::Error| consort_dist::Error::Transport {
        rank: collective.rank(),
        cause: error.into(),
    };
    let messages = collective.all_gather(&serde_json::to_vec(message).map_err(garbled)?)?;
    messages.iter().map(|bytes| Ok(serde_json::from_slice(bytes).map_err(garbled)?)).collect()
}

/// A float that travels as its bits, since JSON has no NaN.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Float(u64);

impl Float {
    pub(crate) fn new(value: f64) -> Self {
        Self(value.to_bits())
    }

    pub(crate) fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}
