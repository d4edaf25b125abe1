//! The messages between a rank and the coordinator (the hub), and their encoding as length-prefixed frames.

use std::{
    fmt,
    io::{self, Read},
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Failure, StopSignal};

/// The time between heartbeats, in both directions.
pub(super) const TICK: Duration = Duration::from_millis(200);

/// A message from a rank to the hub. A payload frame follows, empty unless the message is a call that carries data.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Report {
    Heartbeat(Status),
    /// The rank has entered a collective operation and waits for the reply.
    Call(Call),
    /// The payload is for this rank, on the back end that has no other way to it.
    Mail(usize),
    /// See [`Collective::announce_gpu`](crate::Collective::announce_gpu).
    Gpu(Option<u128>),
    Warning(String),
    Failed(Failure),
}

/// A message from the hub to a rank. A payload frame follows.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Notice {
    Heartbeat,
    /// The payload holds the frames that the call returns.
    Reply,
    /// The payload is from this rank.
    Mail(usize),
    /// The supervisor has received this signal.
    Stop(StopSignal),
    /// The job has failed. Rank 0 prints the error.
    Verdict(Failure),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Status {
    pub(super) step: u64,
    pub(super) activity: String,
    pub(super) background: String,
    pub(super) announcements: u64,
    /// CPU time used so far by all of the rank's threads.
    pub(super) cpu_secs: f64,
}

impl Default for Status {
    fn default() -> Self {
        let (activity, background) = ("starting".to_owned(), String::new());
        Self { step: 0, activity, background, announcements: 0, cpu_secs: 0.0 }
    }
}

/// A collective call. All ranks must make an equal one, or the job fails as desynchronised.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Call {
    pub(super) step: u64,
    pub(super) operation: Operation,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Operation {
    /// The start of a sum or a gather of tensors.
    Transfer {
        is_sum: bool,
        elements: usize,
        /// A hash of the tensors' lengths and owners, and of a sum's order.
        layout: u64,
        is_through_nccl: bool,
    },
    AllGather,
    /// Only rank 0 gets the payloads. The other ranks go on waiting, for a broadcast from rank 0.
    Combine,
    Broadcast {
        root: usize,
    },
    Barrier,
    /// The barrier at the end of the job. It differs from `Barrier`, so a rank that returns early causes a mismatch.
    Finish,
}

impl fmt::Display for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.operation {
            Operation::Transfer { is_sum, elements, layout, is_through_nccl } => {
                let kind = if *is_sum { "sum" } else { "gather" };
                let place = if *is_through_nccl { " on its GPU" } else { "" };
                write!(
                    formatter,
                    "a {kind} of {elements} elements{place} (layout {:04x})",
                    layout >> 48
                )
            }
            Operation::Combine => write!(formatter, "a gather on rank 0"),
            Operation::AllGather => write!(formatter, "an all-gather"),
            Operation::Broadcast { root } => write!(formatter, "a broadcast from rank {root}"),
            Operation::Barrier => write!(formatter, "a barrier"),
            Operation::Finish => write!(formatter, "the job's final barrier"),
        }?;
        write!(formatter, " at step {}", self.step)
    }
}

/// Concatenates `parts` into one buffer, each prefixed with its length.
pub(super) fn frames<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for part in parts {
        bytes.extend((part.len() as u64).to_le_bytes());
        bytes.extend(part);
    }
    bytes
}

pub(super) fn read_frame(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let (mut length, mut frame) = ([0; 8], Vec::new());
    stream.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    match stream.take(length).read_to_end(&mut frame)? as u64 == length {
        true => Ok(frame),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

pub(super) fn encode(message: &impl Serialize, payload: &[u8]) -> Vec<u8> {
    let message = serde_json::to_vec(message).expect("messages have only names as keys");
    frames([&message, payload])
}

/// Whether `bytes` hold the whole of their first message.
pub(super) fn starts_with_message(bytes: &[u8]) -> bool {
    fn after_frame(bytes: &[u8]) -> Option<&[u8]> {
        let (length, rest) = bytes.split_first_chunk()?;
        rest.get(usize::try_from(u64::from_le_bytes(*length)).ok()?..)
    }
    after_frame(bytes).and_then(after_frame).is_some()
}

pub(super) fn read_message<T: DeserializeOwned>(
    stream: &mut impl Read,
) -> io::Result<(T, Vec<u8>)> {
    Ok((serde_json::from_slice(&read_frame(stream)?)?, read_frame(stream)?))
}
