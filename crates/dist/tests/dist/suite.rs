//! The collective test suite that every back end must pass. `cargo xtask gpu-check` runs it on real GPUs.

use std::hash::{DefaultHasher, Hasher};

use candle_core::{DType, Device, Tensor};
use consort_dist::{Collective, Failure, Owned, Ready, SumOrder};

pub(crate) fn suite_on(world: &dyn Collective, device: &Device) -> Result<(), Failure> {
    let (rank, size) = (world.rank(), world.world_size());
    let values =
        |rank: usize, len: usize| (0..len).map(move |index| ((index * (rank + 3)) as f32).sin());

    for lengths in [&[][..], &[1], &[0, 2, 65_534, 65_536, 0, 7], &[2_200_001, 5]] {
        let local = lengths.iter().map(|&len| Tensor::from_iter(values(rank, len), device));
        let mut tensors: Vec<_> = local.collect::<Result<_, _>>()?;
        world.all_reduce(&mut tensors)?;
        for (tensor, &len) in tensors.iter().zip(lengths) {
            let (found, mut exact) = (tensor.to_vec1::<f32>()?, vec![0.0; len]);
            for rank in 0..size {
                exact.iter_mut().zip(values(rank, len)).for_each(|(sum, x)| *sum += f64::from(x));
            }
            // In any order, each of the `size - 1` additions has a rounding error of at most `size * EPSILON / 2`.
            let bound = (size * (size - 1)) as f64 * f64::from(f32::EPSILON) / 2.0;
            let is_close = |(&found, exact): (&f32, f64)| (f64::from(found) - exact).abs() <= bound;
            assert!(found.len() == len && found.iter().zip(exact).all(is_close), "{len}");
            let mut hasher = DefaultHasher::new();
            found.iter().for_each(|value| hasher.write_u32(value.to_bits()));
            let hash = hasher.finish().to_ne_bytes();
            assert_eq!(world.all_gather(&hash)?, vec![hash; size], "the ranks' bits differ");
        }
    }

    // Views, one passed twice and one not contiguous. The all-reduce must not modify their storage.
    let rows = [[1f32, 2.0, 3.0], [4.0, 5.0, 6.0]];
    let (grid, on_cpu) = (Tensor::new(&rows, device)?, Tensor::new(&rows, &Device::Cpu)?);
    let mut views = [on_cpu.narrow(1, 1, 2)?.t()?, grid.get(1)?, grid.get(1)?];
    world.all_reduce(&mut views)?;
    assert_eq!((&views[0] / size as f64)?.round()?.to_vec2::<f32>()?, [[2.0, 5.0], [3.0, 6.0]]);
    assert_eq!(views[2].to_vec1::<f32>()?, rows[1].map(|value| value * size as f32));
    assert_eq!(grid.to_vec2::<f32>()?, rows);
    let doubles = &mut [Tensor::zeros(1, DType::F64, &Device::Cpu)?];
    assert!(size == 1 || world.all_reduce(doubles).is_err());

    ordered_sums(world, device)?;

    let reversed =
        world.combine(&[rank as u8], &mut |all| all.concat().into_iter().rev().collect())?;
    assert_eq!(reversed, Vec::from_iter((0..size as u8).rev()));
    let message = |rank: usize| vec![rank as u8; rank * 400_000];
    assert!(world.all_gather(&message(rank))? == Vec::from_iter((0..size).map(message)));
    for root in 0..size {
        assert!(world.broadcast(root, &message(rank))? == message(root));
    }
    assert!(world.broadcast(size, &[]).is_err());
    Ok(world.barrier()?)
}

/// A sum has the bits that one rank gets alone, however the ranks share its terms.
fn ordered_sums(world: &dyn Collective, device: &Device) -> Result<(), Failure> {
    const TERMS: usize = 7;
    const LENGTHS: [usize; 4] = [70_001, 0, 3, 500];
    let (rank, size) = (world.rank(), world.world_size());
    // The last factor makes some terms subnormal, which a device must not flush to zero.
    let value =
        |term: usize, at: usize| ((term * 31 + at) as f32).sin() * [1.0, 1e4, 1e-40][at % 3];
    let partial_sums = |order: &SumOrder, rank: usize, len: usize| {
        let (terms, mut sums) = (order.terms_of(rank..rank + 1), Vec::<Vec<f32>>::new());
        let add = |a: Vec<f32>, b: Vec<f32>| {
            Ok::<_, Failure>(a.iter().zip(b).map(|(a, b)| a + b).collect())
        };
        for term in terms.clone() {
            order.push(
                &mut sums,
                terms.start..term + 1,
                (0..len).map(|at| value(term, at)).collect(),
                add,
            )?;
        }
        Ok::<_, Failure>(sums)
    };
    for shift in 0..2 {
        // With the shift, rank 0 has no terms.
        let end =
            |rank: usize| if rank + 1 == size { TERMS } else { (rank + 1 - shift) * TERMS / size };
        let order =
            SumOrder::new((0..size).map(|rank| end(rank) - rank.checked_sub(1).map_or(0, end)));
        let mut tensors = Vec::new();
        for (index, len) in LENGTHS.into_iter().enumerate() {
            let values =
                partial_sums(&order, rank, len)?.into_iter().map(|sum| Tensor::new(sum, device));
            let values = values.collect::<Result<_, _>>()?;
            tensors.push(Owned { owner: (index + shift) % size, shape: len.into(), values });
        }
        let mut buckets = tensors.chunks(3).map(|bucket| (Ready::default(), bucket.to_vec()));
        let sums = world.reduce_scatter(&order, device, &mut buckets)?;
        for (tensor, sum) in tensors.iter_mut().zip(sums) {
            assert_eq!(sum.is_some(), tensor.owner == rank);
            tensor.values = Vec::from_iter(sum);
        }
        for (sum, len) in world.gather_owned(device, tensors)?.iter().zip(LENGTHS) {
            assert!(
                [sum.to_vec1::<f32>()?] == *partial_sums(&SumOrder::new([TERMS]), 0, len)?,
                "{len}"
            );
        }
    }
    Ok(())
}
