//! Moves and adds tensors in the host's memory, one chunk at a time, over any of the CPU's back ends.

use std::{borrow::Cow, collections::BTreeMap, ops::Range};

use candle_core::{CpuStorage, Device, Shape, Storage, Tensor};

use super::{Mpi, Parcels, SharedMemory, memory, mpi, route};
use crate::{
    Error, Result, SumOrder,
    job::{link::Link, wire::Report},
    routes::Medium,
};

/// Elements per message through the hub. Kept small, since heartbeats share the socket.
const HUB_CHUNK_LEN: usize = 1 << 18;

/// The back end for CPU tensors.
pub(in crate::job) enum Transport {
    Memory(SharedMemory),
    Mpi(Mpi),
    Hub,
}

impl Transport {
    fn chunk_len(&self) -> usize {
        match self {
            Self::Memory(_) => memory::CHUNK_LEN,
            Self::Mpi(_) => mpi::CHUNK_LEN,
            Self::Hub => HUB_CHUNK_LEN,
        }
    }

    /// Starts sending the concatenated `slices`. Returns false, and does nothing, while the last chunk is under way.
    fn try_send(&mut self, link: &Link, peer: usize, slices: &[&[f32]]) -> Result<bool> {
        match self {
            Self::Memory(memory) => Ok(memory.try_send(peer, slices)),
            Self::Mpi(mpi) => mpi.try_send(peer, slices).map_err(|error| link.error(error)),
            Self::Hub => {
                let bytes = slices.iter().copied().flatten().flat_map(|x| x.to_le_bytes());
                // A send error is ignored, since the link's reader then fails too and sets the verdict.
                let _ = link.report(&Report::Mail(peer), &Vec::from_iter(bytes));
                Ok(true)
            }
        }
    }

    /// Calls `take` with the next chunk from `peer`, which has `len` elements. Returns false if it has not arrived.
    fn try_receive(
        &mut self,
        link: &Link,
        peer: usize,
        len: usize,
        take: impl FnOnce(&[f32]),
    ) -> Result<bool> {
        let floats = |bytes: Vec<u8>| {
            Vec::from_iter(bytes.as_chunks().0.iter().map(|x| f32::from_le_bytes(*x)))
        };
        match self {
            Self::Memory(memory) => Ok(memory.try_receive(peer, len, take)),
            Self::Mpi(mpi) => Ok(mpi
                .try_receive(peer, len)
                .map_err(|error| link.error(error))?
                .map(take)
                .is_some()),
            Self::Hub => Ok(link.take_mail(peer).map(|bytes| take(&floats(bytes))).is_some()),
        }
    }

    /// Whether the peers can get all chunks without this rank's help. MPI moves data only while it is called.
    fn has_sent_all(&mut self, link: &Link) -> Result<bool> {
        let Self::Mpi(mpi) = self else { return Ok(true) };
        mpi.has_sent().map_err(|error| link.error(error))
    }
}

/// Runs a sum in `order`, or else a gather. Returns the tensors that this rank ends with, by owner.
pub(super) fn run(
    transport: &mut Transport,
    link: &Link,
    order: Option<&SumOrder>,
    parcels: &Parcels,
) -> Result<BTreeMap<usize, Vec<Tensor>>> {
    let tensors = parcels.values().flat_map(|parcel| parcel.values.iter().flatten());
    let guards = Vec::from_iter(tensors.map(Tensor::storage_and_layout));
    let mut inputs = guards.iter().map(|(storage, layout)| match &**storage {
        Storage::Cpu(CpuStorage::F32(elements)) => {
            Cow::Borrowed(&elements[layout.start_offset()..][..layout.shape().elem_count()])
        }
        _ => unreachable!("each is f32, and has been brought to the CPU"),
    });
    let pieces = parcels.iter().map(|(&owner, parcel)| {
        let pieces = parcel.values.iter().map(|list| inputs.by_ref().take(list.len()).collect());
        (owner, pieces.collect())
    });
    let results = route(&mut Host { transport, link, parcels }, link, order, pieces.collect())?;
    let to_tensors = |(owner, piece): (usize, Piece)| {
        let parcel = &parcels[&owner];
        let tensors = piece.into_iter().enumerate().map(|(index, elements)| match elements {
            Cow::Owned(elements) => Tensor::from_vec(elements, &parcel.shapes[index], &Device::Cpu),
            Cow::Borrowed(_) => Ok(parcel.values[0][index].clone()),
        });
        Ok((owner, tensors.collect::<Result<_, _>>().map_err(|error| link.error(error))?))
    };
    results.into_iter().map(to_tensors).collect()
}

/// The elements of each of a parcel's tensors. They are borrowed from the caller until something is added to them.
type Piece<'a> = Vec<Cow<'a, [f32]>>;

struct Host<'a> {
    transport: &'a mut Transport,
    link: &'a Link,
    parcels: &'a Parcels,
}

impl<'a> Medium for Host<'a> {
    type Piece = Piece<'a>;
    type Error = Error;

    fn swap(
        &mut self,
        sends: &[(usize, &Piece<'a>)],
        receives: &[(usize, usize)],
    ) -> Result<Vec<Piece<'a>>> {
        let Self { transport, link, parcels } = self;
        let chunk_len = transport.chunk_len();
        let outgoing = sends.iter().flat_map(|&(peer, piece)| {
            chunks(piece.iter().map(|elements| elements.len()), chunk_len).into_iter().map(
                move |spans| {
                    (
                        peer,
                        Vec::from_iter(spans.into_iter().map(|(index, span)| &piece[index][span])),
                    )
                },
            )
        });
        let lens = |owner| parcels[&owner].shapes.iter().map(Shape::elem_count);
        let incoming = receives.iter().enumerate().flat_map(|(piece, &(peer, owner))| {
            chunks(lens(owner), chunk_len).into_iter().map(move |spans| (peer, piece, spans))
        });
        let empty =
            |&(_, owner): &(usize, usize)| Vec::from_iter(lens(owner).map(Vec::with_capacity));
        let mut received = Vec::from_iter(receives.iter().map(empty));

        let (mut outgoing, mut incoming) = (outgoing.peekable(), incoming.peekable());
        while outgoing.peek().is_some() || incoming.peek().is_some() {
            // The timeout starts again with each chunk, so a slow link is not taken for a dead one.
            link.wait_until(|| {
                let has_sent = match outgoing.peek() {
                    Some((peer, slices)) => transport.try_send(link, *peer, slices)?,
                    None => false,
                };
                let has_received = match incoming.peek() {
                    Some((peer, piece, spans)) => {
                        let len = spans.iter().map(|(_, span)| span.len()).sum();
                        transport.try_receive(link, *peer, len, |mut chunk| {
                            for (index, span) in spans {
                                received[*piece][*index].extend_from_slice(&chunk[..span.len()]);
                                chunk = &chunk[span.len()..];
                            }
                        })?
                    }
                    None => false,
                };
                outgoing.next_if(|_| has_sent);
                incoming.next_if(|_| has_received);
                Ok(has_sent || has_received)
            })?;
        }
        link.wait_until(|| transport.has_sent_all(link))?;
        Ok(received.into_iter().map(|piece| piece.into_iter().map(Cow::Owned).collect()).collect())
    }

    fn add(&mut self, left: Piece<'a>, right: Piece<'a>) -> Result<Piece<'a>> {
        let add = |pair| {
            // Addition is commutative, so the sum can take the place of whichever term needs no copy.
            let ((mut sums @ Cow::Owned(_), terms) | (terms, mut sums)): (
                Cow<'a, [f32]>,
                Cow<[f32]>,
            ) = pair;
            sums.to_mut().iter_mut().zip(&*terms).for_each(|(sum, term)| *sum += term);
            sums
        };
        Ok(left.into_iter().zip(right).map(add).collect())
    }
}

/// Cuts concatenated tensors of these lengths into chunks. A chunk is a list of `(tensor's index, its elements)`.
fn chunks(lens: impl Iterator<Item = usize>, chunk_len: usize) -> Vec<Vec<(usize, Range<usize>)>> {
    let (mut chunks, mut position) = (Vec::new(), 0);
    for (index, len) in lens.enumerate() {
        let mut start = 0;
        while start < len {
            let taken = (len - start).min(chunk_len - position % chunk_len);
            chunks.resize_with(position / chunk_len + 1, Vec::new);
            chunks[position / chunk_len].push((index, start..start + taken));
            (start, position) = (start + taken, position + taken);
        }
    }
    chunks
}
