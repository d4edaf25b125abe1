//! The routes by which partial sums reach the rank that owns their tensor, and by which results spread from that rank.
//!
//! Ranks form blocks of 2, 4, 8 and so on. In each round, the two halves of a block bring what they have of a tensor
//! together on one rank, its holder, until the block is the whole world and the holder is the owner. So a rank sends
//! about as much as in a ring, in a logarithmic number of rounds, and most of it stays within a host.

use std::{collections::BTreeMap, convert::Infallible};

use crate::SumOrder;

/// A way to move and add pieces. A piece is one value of all the tensors that have the same owner.
pub(crate) trait Medium {
    type Piece;
    type Error;

    /// Sends each `(peer, piece)`, and at the same time receives a piece for each `(peer, owner)`.
    ///
    /// All ranks list their transfers by ascending owner, so making them one at a time cannot deadlock.
    fn swap(
        &mut self,
        sends: &[(usize, &Self::Piece)],
        receives: &[(usize, usize)],
    ) -> Result<Vec<Self::Piece>, Self::Error>;

    fn add(&mut self, left: Self::Piece, right: Self::Piece) -> Result<Self::Piece, Self::Error>;
}

/// One rank's view of one round.
#[derive(Clone, Copy)]
struct Round {
    rank: usize,
    world_size: usize,
    /// The number of ranks in each half of a block. The world's last block may be cut short.
    half: usize,
}

impl Round {
    fn all(rank: usize, world_size: usize) -> impl DoubleEndedIterator<Item = Self> {
        let rounds = 0..world_size.next_power_of_two().ilog2();
        rounds.map(move |round| Self { rank, world_size, half: 1 << round })
    }

    /// The ranks of the half that `rank` is in.
    fn half_of(self, rank: usize) -> std::ops::Range<usize> {
        let start = rank / self.half * self.half;
        start..start + self.half
    }

    /// The holder of `owner`'s piece among the block of `size` ranks that `member` is in.
    fn holder(self, owner: usize, member: usize, size: usize) -> usize {
        let (mut holder, mut half) = (owner, self.world_size.next_power_of_two() / 2);
        while half >= size {
            let start = member / half * half;
            holder = start + holder % half % half.min(self.world_size - start);
            half /= 2;
        }
        holder
    }

    /// `[holder in the whole block, holder in its other half]`, unless the block has only one half.
    fn ends(self, owner: usize) -> Option<[usize; 2]> {
        let near = self.holder(owner, self.rank, 2 * self.half);
        let other_half = self.half_of(near ^ self.half).start;
        (other_half < self.world_size).then(|| [near, self.holder(owner, other_half, self.half)])
    }
}

/// Completes the sums in `order`. `held` has this rank's partial sums by owner. Returns the sum that this rank owns.
pub(crate) fn reduce<M: Medium>(
    medium: &mut M,
    rank: usize,
    order: &SumOrder,
    mut held: BTreeMap<usize, Vec<M::Piece>>,
) -> Result<Option<M::Piece>, M::Error> {
    for round in Round::all(rank, order.world_size()) {
        let subtrees_of = |rank| order.subtrees(order.terms_of(round.half_of(rank)));
        let (ours, theirs) = (subtrees_of(rank), subtrees_of(rank ^ round.half));
        let (mut sent, mut receives, mut kept) = (Vec::new(), Vec::new(), Vec::new());
        for (owner, pieces) in std::mem::take(&mut held) {
            match round.ends(owner) {
                Some([near, far]) if near == rank => {
                    receives.extend(theirs.iter().map(|_| (far, owner)));
                    kept.push((owner, pieces));
                }
                Some([near, _]) => sent.extend(pieces.into_iter().map(|piece| (near, piece))),
                None => drop(held.insert(owner, pieces)),
            }
        }
        let sends = Vec::from_iter(sent.iter().map(|(peer, piece)| (*peer, piece)));
        let mut received = medium.swap(&sends, &receives)?.into_iter();
        drop(sent);

        let is_left = rank & round.half == 0;
        let first_term = order.terms_of(round.half_of(rank & !round.half)).start;
        for (owner, local) in kept {
            let remote = Vec::from_iter(received.by_ref().take(theirs.len()));
            let (mut sums, right, subtrees) =
                if is_left { (local, remote, &theirs) } else { (remote, local, &ours) };
            for (piece, terms) in right.into_iter().zip(subtrees) {
                order.push(&mut sums, first_term..terms.end, piece, |a, b| medium.add(a, b))?;
            }
            held.insert(owner, sums);
        }
    }
    Ok(held.remove(&rank).and_then(|mut sums| sums.pop()))
}

/// Copies the piece of each of `owners` to every rank, by the reverse routes. `held` has the piece of this rank, if any.
pub(crate) fn spread<M: Medium>(
    medium: &mut M,
    [rank, world_size]: [usize; 2],
    owners: &[usize],
    mut held: BTreeMap<usize, M::Piece>,
) -> Result<BTreeMap<usize, M::Piece>, M::Error> {
    for round in Round::all(rank, world_size).rev() {
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for &owner in owners {
            match round.ends(owner) {
                Some([near, far]) if near == rank => sends.push((far, &held[&owner])),
                Some([near, far]) if far == rank => receives.push((near, owner)),
                _ => {}
            }
        }
        let received = medium.swap(&sends, &receives)?;
        held.extend(receives.into_iter().map(|(_, owner)| owner).zip(received));
    }
    Ok(held)
}

/// What one rank sends in each round, as `(peer, elements)`, for a model of a step's time.
#[doc(hidden)]
#[derive(Default)]
pub struct Traffic {
    pub rounds: Vec<Vec<(usize, usize)>>,
    lens: Vec<usize>,
}

impl Traffic {
    /// The traffic of a reduce-scatter in which rank `r` owns `lens[r]` elements.
    pub fn of_reducing(rank: usize, order: &SumOrder, lens: &[usize]) -> Self {
        let mut traffic = Self { lens: lens.to_vec(), ..Self::default() };
        let parts = order.subtrees(order.terms_of(rank..rank + 1)).len();
        let held = lens.iter().map(|&len| vec![len; parts]).enumerate().collect();
        let Ok(_) = reduce(&mut traffic, rank, order, held);
        traffic
    }

    /// The traffic of gathering `lens[r]` elements from each rank `r`.
    pub fn of_gathering(rank: usize, lens: &[usize]) -> Self {
        let mut traffic = Self { lens: lens.to_vec(), ..Self::default() };
        let (owners, held) = (Vec::from_iter(0..lens.len()), [(rank, lens[rank])].into());
        let Ok(_) = spread(&mut traffic, [rank, lens.len()], &owners, held);
        traffic
    }
}

impl Medium for Traffic {
    type Piece = usize;
    type Error = Infallible;

    fn swap(
        &mut self,
        sends: &[(usize, &usize)],
        receives: &[(usize, usize)],
    ) -> Result<Vec<usize>, Infallible> {
        self.rounds.push(sends.iter().map(|&(peer, &len)| (peer, len)).collect());
        Ok(receives.iter().map(|&(_, owner)| self.lens[owner]).collect())
    }

    fn add(&mut self, left: usize, _: usize) -> Result<usize, Infallible> {
        Ok(left)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::mpsc::{Receiver, Sender, channel},
        thread,
    };

    use super::*;

    /// Pieces are formulas, so a result shows every addition that made it.
    struct Channels(Vec<Sender<String>>, Vec<Receiver<String>>);

    impl Medium for Channels {
        type Piece = String;
        type Error = Infallible;

        fn swap(
            &mut self,
            sends: &[(usize, &String)],
            receives: &[(usize, usize)],
        ) -> Result<Vec<String>, Infallible> {
            sends.iter().for_each(|&(peer, piece)| self.0[peer].send(piece.clone()).unwrap());
            Ok(receives.iter().map(|&(peer, _)| self.1[peer].recv().unwrap()).collect())
        }

        fn add(&mut self, left: String, right: String) -> Result<String, Infallible> {
            Ok(format!("({left} + {right})"))
        }
    }

    /// What each rank has after summing and spreading a piece for each of `owners`.
    fn all_reduce(counts: &[usize], owners: &[usize]) -> Vec<Vec<String>> {
        let (order, size) = (&SumOrder::new(counts.iter().copied()), counts.len());
        let mut media = Vec::from_iter((0..size).map(|_| Channels(Vec::new(), Vec::new())));
        for (from, to) in (0..size * size).map(|pair| (pair / size, pair % size)) {
            let (sender, receiver) = channel();
            media[from].0.push(sender);
            media[to].1.push(receiver);
        }
        let run = |(rank, mut medium): (usize, Channels)| {
            let terms = order.terms_of(rank..rank + 1);
            let mut held = BTreeMap::from_iter(owners.iter().map(|&owner| (owner, Vec::new())));
            for (owner, sums) in &mut held {
                for term in terms.clone() {
                    let (covered, value) = (terms.start..term + 1, format!("{owner}.{term}"));
                    let Ok(()) = order.push(sums, covered, value, |a, b| medium.add(a, b));
                }
            }
            let Ok(sum) = reduce(&mut medium, rank, order, held);
            let held = sum.into_iter().map(|sum| (rank, sum)).collect();
            let Ok(all) = spread(&mut medium, [rank, size], owners, held);
            all.into_values().collect()
        };
        thread::scope(|scope| {
            let ranks = media.into_iter().enumerate().map(|rank| scope.spawn(move || run(rank)));
            Vec::from_iter(ranks).into_iter().map(|rank| rank.join().unwrap()).collect()
        })
    }

    fn formula(owner: usize, start: usize, end: usize) -> String {
        let middle = (start + end).div_ceil(2);
        match end - start {
            1 => format!("{owner}.{start}"),
            _ => format!("({} + {})", formula(owner, start, middle), formula(owner, middle, end)),
        }
    }

    #[test]
    fn any_split_of_the_terms_makes_the_same_additions() {
        assert_eq!(all_reduce(&[2, 0, 3], &[1])[2], ["(((1.0 + 1.1) + 1.2) + (1.3 + 1.4))"]);
        let mut random = fastrand::Rng::with_seed(0);
        for size in (1..=19).cycle().take(150) {
            let mut counts = Vec::from_iter((0..size).map(|_| random.usize(0..5)));
            counts[random.usize(..size)] += 1;
            let owners = Vec::from_iter((0..size).filter(|_| random.u8(..4) > 0));
            let sums = owners.iter().map(|&owner| formula(owner, 0, counts.iter().sum()));
            assert_eq!(
                all_reduce(&counts, &owners),
                vec![Vec::from_iter(sums); size],
                "{counts:?}"
            );
        }
    }

    #[test]
    fn a_rank_sends_as_much_as_in_a_ring_and_seven_eighths_stay_within_its_host() {
        let (order, lens) = (SumOrder::new([3; 64]), [10; 64]);
        for traffic in [Traffic::of_reducing(21, &order, &lens), Traffic::of_gathering(21, &lens)] {
            let to = |peers: std::ops::Range<usize>| -> usize {
                let sends = traffic.rounds.iter().flatten();
                sends.filter(|send| peers.contains(&send.0)).map(|send| send.1).sum()
            };
            assert_eq!((traffic.rounds.len(), to(0..64), to(16..24)), (6, 630, 560));
        }
    }
}
