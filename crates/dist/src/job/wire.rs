//! What a rank and the hub say to each other.

use std::{
    fmt,
    io::{self, Read},
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Failure, StopSignal};

/// The time between heartbeats, in both directions.
pub(super) const PULSE: Duration = Duration::from_millis(200);

/// From a rank. A frame of payload follows each, empty unless it is a call that gathers.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Report {
    Heartbeat(Status),
    /// The rank now waits for a reply.
    Call(Call),
    Warning(String),
    Failed(Failure),
}

/// From the hub, to every rank. A frame of payload follows each.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Notice {
    Heartbeat,
    /// The payload has a frame from each rank, in order, or the one frame of their sum.
    Reply,
    /// The supervisor has received this signal.
    Stop(StopSignal),
    /// The job is over, and rank 0 will say why.
    Verdict(Failure),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Status {
    pub(super) step: u64,
    pub(super) activity: String,
    pub(super) background: String,
    pub(super) announcements: u64,
    /// The processor time of all its threads so far.
    pub(super) cpu_secs: f64,
}

impl Default for Status {
    fn default() -> Self {
        let (activity, background) = ("starting".to_owned(), String::new());
        Self { step: 0, activity, background, announcements: 0, cpu_secs: 0.0 }
    }
}

/// All that must be equal among the ranks that meet in a collective operation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Call {
    pub(super) step: u64,
    pub(super) operation: Operation,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Operation {
    AllReduce {
        lengths: Vec<usize>,
        is_through_nccl: bool,
    },
    /// A piece of an all-reduce, whose elements are in the payload.
    Sum,
    AllGather,
    Broadcast {
        root: usize,
    },
    Barrier,
    /// A meeting like the others, so that a rank that returns early is out of step.
    Finish,
}

impl fmt::Display for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.operation {
            Operation::AllReduce { lengths, is_through_nccl } => {
                let size = match (lengths.len(), lengths.iter().sum::<usize>()) {
                    (0..=4, _) => format!("{lengths:?} elements"),
                    (tensors, elements) => format!("{elements} elements in {tensors} tensors"),
                };
                let place = if *is_through_nccl { " on its GPU" } else { "" };
                write!(formatter, "an all-reduce of {size}{place}")
            }
            Operation::Sum => write!(formatter, "an all-reduce"),
            Operation::AllGather => write!(formatter, "an all-gather"),
            Operation::Broadcast { root } => write!(formatter, "a broadcast from rank {root}"),
            Operation::Barrier => write!(formatter, "a barrier"),
            Operation::Finish => write!(formatter, "the end of the job"),
        }?;
        write!(formatter, " at step {}", self.step)
    }
}

/// Each part after its length, as one piece to write.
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

pub(super) fn read_message<T: DeserializeOwned>(
    stream: &mut impl Read,
) -> io::Result<(T, Vec<u8>)> {
    Ok((serde_json::from_slice(&read_frame(stream)?)?, read_frame(stream)?))
}

pub(super) fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes))
}
