//! What a rank and its supervisor say to each other.

use std::{
    fmt,
    io::{self, Read, Write},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::Failure;

/// The time between a rank's heartbeats.
pub(super) const PULSE: Duration = Duration::from_millis(200);

/// From a rank. A frame of payload follows each, empty unless it is a call that gathers.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Report {
    Heartbeat(Status),
    /// The rank now waits for a frame from each rank, in order.
    Call(Call),
    Warning(String),
    Failed(Failure),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Status {
    pub(super) step: u64,
    pub(super) activity: String,
    pub(super) announcements: u64,
    /// The processor time of all its threads so far.
    pub(super) cpu_secs: f64,
}

impl Default for Status {
    fn default() -> Self {
        Self { step: 0, activity: "starting".to_owned(), announcements: 0, cpu_secs: 0.0 }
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
    },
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
            Operation::AllReduce { lengths } if lengths.len() <= 4 => {
                write!(formatter, "an all-reduce of {lengths:?} elements")
            }
            Operation::AllReduce { lengths } => {
                let (tensors, elements) = (lengths.len(), lengths.iter().sum::<usize>());
                write!(formatter, "an all-reduce of {elements} elements in {tensors} tensors")
            }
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

pub(super) fn write_report(
    stream: &mut impl Write,
    report: &Report,
    payload: &[u8],
) -> io::Result<()> {
    stream.write_all(&frames([&serde_json::to_vec(report)?, payload]))
}

pub(super) fn read_report(stream: &mut impl Read) -> io::Result<(Report, Vec<u8>)> {
    Ok((serde_json::from_slice(&read_frame(stream)?)?, read_frame(stream)?))
}
