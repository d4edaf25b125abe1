//! The one suite that every back end must pass.

use candle_core::{Device, Tensor};
use consort_dist::{Collective, Failure};

use crate::job::{on_ranks, run};

fn suite(world: &dyn Collective) -> Result<(), Failure> {
    let (rank, size) = (world.rank(), world.world_size());
    let values =
        |rank: usize, len: usize| (0..len).map(move |index| ((index * (rank + 3)) as f32).sin());

    for lengths in [&[][..], &[1], &[0, 2, 65_534, 65_536, 0, 7], &[300_001, 5]] {
        let own = lengths.iter().map(|&len| Tensor::from_iter(values(rank, len), &Device::Cpu));
        let mut tensors: Vec<_> = own.collect::<Result<_, _>>()?;
        world.all_reduce(&mut tensors)?;
        for (tensor, &len) in tensors.iter().zip(lengths) {
            let add = |sums: Vec<f32>, rank| {
                Vec::from_iter(sums.iter().zip(values(rank, len)).map(|(a, b)| a + b))
            };
            assert!(
                tensor.to_vec1::<f32>()? == (1..size).fold(values(0, len).collect(), add),
                "{len}"
            );
        }
    }

    // A view that is not contiguous, given twice, whose storage must stay as it is.
    let grid = Tensor::new(&[[1f32, 2.0, 3.0], [4.0, 5.0, 6.0]], &Device::Cpu)?;
    let mut views = [grid.narrow(1, 1, 2)?.t()?, grid.get(1)?, grid.get(1)?];
    world.all_reduce(&mut views)?;
    assert_eq!((&views[0] / size as f64)?.round()?.to_vec2::<f32>()?, [[2.0, 5.0], [3.0, 6.0]]);
    assert_eq!(views[2].to_vec1::<f32>()?, [4.0, 5.0, 6.0].map(|value| value * size as f32));
    assert_eq!(grid.sum_all()?.to_scalar::<f32>()?, 21.0);

    let message = |rank: usize| vec![rank as u8; rank * 400_000];
    assert!(world.all_gather(&message(rank))? == Vec::from_iter((0..size).map(message)));
    for root in 0..size {
        assert!(world.broadcast(root, &message(rank))? == message(root));
    }
    assert!(world.broadcast(size, &[]).is_err());
    Ok(world.barrier()?)
}

#[track_caller]
fn passes_on(ranks: usize) {
    let ending = run(on_ranks(ranks), suite);
    assert!(ending.has_succeeded, "{:?}\n{}", ending.error, ending.stderr);
}

#[test]
fn a_world_of_one() {
    passes_on(1);
}

#[test]
fn two_ranks_on_one_host() {
    passes_on(2);
}

#[test]
fn five_ranks_on_one_host() {
    passes_on(5);
}
