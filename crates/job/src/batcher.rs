//! Collates examples into micro-batches on the loader's threads, so that the training thread copies nothing.

use std::{
    collections::HashMap,
    mem::take,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use candle_core::Device;
use consort_data::{Dataset, Key, Monitor, Plan, Sampler};

use crate::{Error, Example, Examples, Result};

pub(crate) struct MicroBatch<B> {
    pub(crate) batch: B,
    pub(crate) origins: Vec<String>,
    pub(crate) audio_secs: Option<f64>,
}

/// Acts as both the loader's sampler and its dataset, so it knows which example keys belong to the same micro-batch.
pub(crate) struct Batcher<E: Examples> {
    pub(crate) examples: Arc<E>,
    pub(crate) sampler: Arc<dyn Sampler>,
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    pub(crate) device: Device,
    pub(crate) pending: Mutex<HashMap<Key, Slot<E::Value>>>,
}

/// A partly loaded micro-batch, and one example's index in it.
type Slot<T> = (Arc<Mutex<Draft<T>>>, usize);

pub(crate) struct Draft<T> {
    keys: Vec<Key>,
    /// The examples that are ready, but wait for one before them.
    early: HashMap<usize, Example<T>>,
    /// The examples that have been gathered, in order.
    values: Vec<T>,
    origins: Vec<String>,
    audio_secs: Option<f64>,
}

impl<T> Draft<T> {
    fn new(keys: &[Key]) -> Self {
        Self {
            keys: keys.into(),
            early: HashMap::new(),
            values: Vec::new(),
            origins: Vec::new(),
            audio_secs: Some(0.0),
        }
    }
}

impl<E: Examples> Sampler for Batcher<E> {
    fn plan(&self, step: u64) -> Plan {
        let (plan, mut pending) = (self.sampler.plan(step), lock(&self.pending));
        for keys in plan.share(self.rank, self.world_size) {
            let draft = Arc::new(Mutex::new(Draft::new(keys)));
            pending.extend(keys.iter().zip(0..).map(|(&key, index)| (key, (draft.clone(), index))));
        }
        plan
    }
}

impl<E: Examples> Dataset for Batcher<E> {
    /// `Some(micro_batch)` from whichever of its examples finishes loading last, and `None` from the others.
    type Example = Option<MicroBatch<E::Batch>>;
    type Error = Error;

    fn example(&self, key: Key) -> Result<Self::Example> {
        thread_local! {
            // A one-thread pool, so that tensor ops here do not start rayon's global pool and exceed `runtime.threads`.
            static POOL: Option<rayon::ThreadPool> = rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build().ok();
        }
        let example = POOL.with(|_| self.examples.example(key))?;
        let (draft, index) = lock(&self.pending).remove(&key).ok_or_else(|| {
            Error::Failed("the sampler gave a key twice; give each key its own slot".into())
        })?;
        let mut guard = lock(&draft);
        let Draft { keys, early, values, origins, audio_secs } = &mut *guard;
        early.insert(index, example);
        Monitor::stage("batching", None, || {
            while let Some(example) = early.remove(&origins.len()) {
                self.examples.gather(values, example.value, keys.len());
                origins.push(example.origin);
                *audio_secs = audio_secs.zip(example.audio_secs).map(|(sum, secs)| sum + secs);
            }
            if origins.len() < keys.len() {
                return Ok(None);
            }
            let batch = self.examples.collate(take(values), keys, &self.device)?;
            Ok(Some(MicroBatch { batch, origins: take(origins), audio_secs: *audio_secs }))
        })
    }
}

/// Ignores poisoning, since a panic ends the job anyway.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
