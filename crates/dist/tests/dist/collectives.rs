//! The one suite that every back end must pass.

use candle_core::{DType, Device, Tensor};
use consort_dist::{Backend, Collective, Failure, Settings};

use crate::job::{Test, on_ranks, run};

pub(crate) fn suite(world: &dyn Collective) -> Result<(), Failure> {
    suite_on(world, &Device::Cpu)
}

pub(crate) fn suite_on(world: &dyn Collective, device: &Device) -> Result<(), Failure> {
    let (rank, size) = (world.rank(), world.world_size());
    let values =
        |rank: usize, len: usize| (0..len).map(move |index| ((index * (rank + 3)) as f32).sin());

    for lengths in [&[][..], &[1], &[0, 2, 65_534, 65_536, 0, 7], &[2_200_001, 5]] {
        let own = lengths.iter().map(|&len| Tensor::from_iter(values(rank, len), device));
        let mut tensors: Vec<_> = own.collect::<Result<_, _>>()?;
        world.all_reduce(&mut tensors)?;
        for (tensor, &len) in tensors.iter().zip(lengths) {
            let (found, mut exact) = (tensor.to_vec1::<f32>()?, vec![0.0; len]);
            for rank in 0..size {
                exact.iter_mut().zip(values(rank, len)).for_each(|(sum, x)| *sum += f64::from(x));
            }
            // Each addition rounds a sum of at most `size`, in whichever order they are made.
            let bound = (size * (size - 1)) as f64 * f64::from(f32::EPSILON) / 2.0;
            let is_close = |(&found, exact): (&f32, f64)| (f64::from(found) - exact).abs() <= bound;
            assert!(found.len() == len && found.iter().zip(exact).all(is_close), "{len}");
            let bits = Vec::from_iter(found.into_iter().flat_map(f32::to_ne_bytes));
            let hash = xxhash_rust::xxh3::xxh3_64(&bits).to_ne_bytes();
            assert_eq!(world.all_gather(&hash)?, vec![hash; size], "the ranks' bits differ");
        }
    }

    // Views, one of them given twice and one not contiguous, whose storage must stay as it is.
    let rows = [[1f32, 2.0, 3.0], [4.0, 5.0, 6.0]];
    let (grid, on_cpu) = (Tensor::new(&rows, device)?, Tensor::new(&rows, &Device::Cpu)?);
    let mut views = [on_cpu.narrow(1, 1, 2)?.t()?, grid.get(1)?, grid.get(1)?];
    world.all_reduce(&mut views)?;
    assert_eq!((&views[0] / size as f64)?.round()?.to_vec2::<f32>()?, [[2.0, 5.0], [3.0, 6.0]]);
    assert_eq!(views[2].to_vec1::<f32>()?, rows[1].map(|value| value * size as f32));
    assert_eq!(grid.to_vec2::<f32>()?, rows);
    let doubles = &mut [Tensor::zeros(1, DType::F64, &Device::Cpu)?];
    assert!(size == 1 || world.all_reduce(doubles).is_err());

    let message = |rank: usize| vec![rank as u8; rank * 400_000];
    assert!(world.all_gather(&message(rank))? == Vec::from_iter((0..size).map(message)));
    for root in 0..size {
        assert!(world.broadcast(root, &message(rank))? == message(root));
    }
    assert!(world.broadcast(size, &[]).is_err());
    Ok(world.barrier()?)
}

fn through(backend: Backend, devices: usize) -> Settings {
    let mut settings = on_ranks(devices);
    settings.backend = backend;
    settings
}

#[test]
fn a_world_of_one() {
    run(on_ranks(1), suite).is_success();
}

#[test]
fn two_ranks_through_shared_memory() {
    run(on_ranks(2), suite).is_success();
}

#[test]
fn each_rank_gets_its_share_of_the_cores_in_candle_too() {
    let ending = run(on_ranks(2), |world| {
        let share = (std::thread::available_parallelism()?.get() / 2).max(1);
        assert_eq!([world.threads(), rayon::current_num_threads()], [share; 2]);
        assert_eq!(candle_core::utils::get_num_threads(), share);
        Ok(())
    });
    ending.is_success();
}

#[test]
fn five_ranks_through_shared_memory() {
    run(on_ranks(5), suite).is_success();
}

#[test]
fn three_ranks_through_the_hub() {
    run(through(Backend::Tcp, 3), suite).is_success();
}

#[test]
#[ignore = "needs the mpiexec of MPICH 5 on the PATH"]
fn three_ranks_through_mpi() {
    let test = Test::begin(&through(Backend::Mpi, 3), suite);
    let ending = test.end(vec![test.command(&["mpiexec", "-n", "3"]).spawn().unwrap()], 3);
    ending.is_success();
    assert!(ending.stderr.contains("sum through MPI"), "{}", ending.stderr);
}

#[test]
#[ignore = "needs the mpiexec of MPICH 5 on the PATH"]
fn mpiexec_on_one_host_takes_shared_memory_also_through_a_script() {
    let test = Test::begin(&on_ranks(1), suite);
    let launcher = ["mpiexec", "-n", "2", "sh", "-c", r#""$0" "$@"; exit $?"#];
    let ending = test.end(vec![test.command(&launcher).spawn().unwrap()], 2);
    ending.is_success();
    assert!(ending.stderr.contains("sum through shared memory"), "{}", ending.stderr);
}
