//! The self-check on the simulator, with kernels that are right and with ones that are made wrong.

use std::{
    io::{Read, Seek},
    path::Path,
    sync::Arc,
};

use super::*;
use crate::{
    NormOptions, Traced,
    gpu::{simulator::Simulator, sources},
    rms_norm,
};

/// A process's view of a simulated card whose verdicts are kept in `folder`.
fn card(simulator: Simulator, folder: &Path) -> (&'static Card, &'static Simulator) {
    let cache = Cache::within(Some(folder.to_owned()), "simulator").into();
    let backend = Box::leak(Box::new(simulator));
    (Box::leak(Box::new(Card { backend, trust: Trust { cache, ..Trust::default() } })), backend)
}

/// An RMS norm's result and gradient, twice over, and the warnings that it gave.
fn norm_on(card: &'static Card) -> (Vec<f32>, String) {
    let norm = || -> Result<Vec<f32>> {
        let (input, tape) = (Var::new(&[[3f32, 4.0, 0.0, 0.0]], &Device::Cpu)?, Tape::recording());
        let weight = tape.trace(&Tensor::new(&[1f32, 2.0, 1.0, 1.0], &Device::Cpu)?)?;
        let output: Traced =
            rms_norm(&tape.trace(&input)?, &[&weight], NormOptions::default().epsilon(0.0))?;
        let gradient = output.backward_from(&input.ones_like()?)?.take(&input).unwrap();
        Tensor::cat(&[output.detach(), gradient], 1)?.flatten_all()?.to_vec1()
    };
    let log = Arc::new(tempfile::tempfile().unwrap());
    let subscriber = tracing_subscriber::fmt().with_writer(log.clone()).finish();
    let twice = || card.standing_in(|| norm().and_then(|_| norm())).unwrap();
    let (values, mut warnings) =
        (tracing::subscriber::with_default(subscriber, twice), String::new());
    (&*log).rewind().and_then(|()| (&*log).read_to_string(&mut warnings)).unwrap();
    (values, warnings)
}

#[track_caller]
fn assert_is_right(values: &[f32]) {
    let expected = [1.2, 3.2, 0.0, 0.0, -0.128, 0.096, 0.4, 0.4];
    assert!(values.iter().zip(expected).all(|(found, it)| (found - it).abs() < 1e-6), "{values:?}");
}

#[test]
fn every_family_passes_and_the_check_launches_every_kernel() {
    let folder = tempfile::tempdir().unwrap();
    let (card, simulator) = card(Simulator::default(), folder.path());
    let verdicts = card.standing_in(|| check_kernels(&Device::Cpu));
    assert_eq!(verdicts.len(), Family::ALL.len() + 2 * 4);
    verdicts.iter().for_each(|verdict| assert!(verdict.outcome.is_ok(), "{verdict:?}"));
    for kernel in sources::ALL.iter().flat_map(|source| source.kernels()) {
        assert!(simulator.launches(kernel) > 0, "no case launches {kernel}");
    }
}

#[test]
fn a_right_kernel_is_checked_once_and_then_used() {
    let folder = tempfile::tempdir().unwrap();
    for is_cached in [false, true] {
        let (card, simulator) = card(Simulator::default(), folder.path());
        let (values, warnings) = norm_on(card);
        assert_is_right(&values);
        assert_eq!(warnings, "");
        assert_eq!(simulator.launches("layer_norm"), if is_cached { 2 } else { 4 });
    }
}

#[test]
fn a_wrong_kernel_is_named_once_and_gives_way_to_the_plain_definition() {
    let faults = [
        ("(x - mean) * inverse", "(x - mean) * inverse * 1.001f", "result of layer_norm is off by"),
        ("- normal * of_variance", "", "gradient 1 of layer_norm is off by"),
        ("of_weight[i] = gradient[i] * normal;", "", "gradient 2 of layer_norm is off by NaN"),
        ("struct Run {", "struct {", "layer_norm cannot run: layer_norm.cu does not compile"),
        (
            "float sum = 0, squares = 0;",
            "float sum = 0, squares = 0; if (lane()) __syncthreads();",
            "for ever",
        ),
    ];
    for (right, wrong, expected) in faults {
        let folder = tempfile::tempdir().unwrap();
        // The second would compute rightly, so its warning comes from the cache.
        for simulator in [Simulator::with_fault(right, wrong), Simulator::default()] {
            let (values, warnings) = norm_on(card(simulator, folder.path()).0);
            assert_is_right(&values);
            assert_eq!(
                warnings.matches("layer_norm kernels (f32) failed").count(),
                1,
                "{warnings}"
            );
            assert!(warnings.contains(expected), "{warnings}");
        }
    }
}

#[test]
fn a_verdict_holds_for_one_card_and_a_damaged_one_is_made_again() {
    let folder = tempfile::tempdir().unwrap();
    let cache = |identity| Cache::within(Some(folder.path().to_owned()), identity);
    cache("driver 1").write("verdict", b"wrong");
    assert_eq!(cache("driver 1").read("verdict").unwrap(), b"wrong");
    assert_eq!(cache("driver 2").read("verdict"), None);
    let path = cache("driver 1").path("verdict").unwrap();
    for len in [17, 0] {
        std::fs::File::options().write(true).open(&path).unwrap().set_len(len).unwrap();
        assert_eq!(cache("driver 1").read("verdict"), None);
    }
}
