//! What holds for the Demucs models, the RoFormers and SCNet alike.

use candle_core::{Device, Tensor};
use consort_models::{
    BsRoformerConfig, Demucs, HDemucsConfig, HtDemucsConfig, Lora, LoraConfig,
    MelBandRoformerConfig, Result, Roformer, RoformerConfig, Scnet, ScnetConfig, Separator,
    SeparatorShape, merge_own_adapters,
};
use consort_ops::{Gradients, Kernels, Tape};

use crate::{elements, random};

const SHAPE: SeparatorShape = SeparatorShape::new(2, 3, 1111);

fn tiny_roformer() -> RoformerConfig {
    let mut it = RoformerConfig::default();
    (it.dim, it.depth, it.dim_head, it.heads, it.linear_transformer_depth) = (8, 2, 4, 2, 1);
    (it.time_transformer_depth, it.freq_transformer_depth, it.skip_connection) = (1, 1, true);
    (it.stft_n_fft, it.stft_win_length, it.stft_hop_length) = (128, 128, 60);
    (it.attn_dropout, it.ff_dropout, it.multi_stft_hop_size) = (0.2, 0.2, 50);
    it.multi_stft_resolutions_window_sizes = vec![64];
    it
}

fn tiny_scnet() -> ScnetConfig {
    let mut it = ScnetConfig::default();
    (it.dims, it.nfft, it.win_size, it.hop_size) = (vec![4, 6, 8], 256, 256, 128);
    (it.compress, it.num_dplayer) = (2.0, 2);
    it
}

fn tiny_htdemucs() -> HtDemucsConfig {
    let mut it = HtDemucsConfig::default();
    (it.network.channels, it.network.nfft, it.network.depth) = (4, 256, 2);
    (it.network.dconv_mode, it.network.dconv_comp) = (3, 2.0);
    (it.bottom_channels, it.t_layers, it.t_heads, it.t_dropout) = (12, 2, 2, 0.2);
    it
}

fn models(shape: SeparatorShape, seed: u64) -> Result<[(&'static str, Box<dyn Separator>); 5]> {
    let (mut bands, mut mel) = (BsRoformerConfig::default(), MelBandRoformerConfig::default());
    (bands.network, bands.freqs_per_bands) = (tiny_roformer(), vec![5, 20, 40]);
    (mel.network, mel.num_bands) = (tiny_roformer(), 5);
    let mut hybrid = HDemucsConfig::default();
    (hybrid.network, hybrid.dconv_attn, hybrid.dconv_lstm) = (tiny_htdemucs().network, 2, 2);
    (hybrid.network.depth, hybrid.network.norm_starts) = (4, 2);
    let cpu = &Device::Cpu;
    Ok([
        ("bs_roformer", Box::new(Roformer::band_split(&bands, shape, seed, cpu)?)),
        ("mel_band_roformer", Box::new(Roformer::mel_band(&mel, shape, seed, cpu)?)),
        ("scnet", Box::new(Scnet::new(&tiny_scnet(), shape, seed, cpu)?)),
        ("htdemucs", Box::new(Demucs::hybrid_transformer(&tiny_htdemucs(), shape, seed, cpu)?)),
        ("hdemucs", Box::new(Demucs::hybrid(&hybrid, shape, seed, cpu)?)),
    ])
}

fn mixture() -> Tensor {
    random(&[2, SHAPE.channels, SHAPE.chunk_samples], 1)
}

/// Each parameter's gradient, in the order of their names.
fn gradients(model: &dyn Separator, tape: Tape) -> Vec<Vec<f64>> {
    let output = model.forward(&tape.with_examples(&[5, 6]).trace(&mixture()).unwrap()).unwrap();
    let mut all: Gradients = output.backward_from(&random(output.dims(), 2)).unwrap();
    let take = |it: &consort_ops::Parameter| elements(&all.take(&it.var).expect(&it.name));
    model.parameters().trainable().map(take).collect()
}

fn distance(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
}

fn size(values: &[f64]) -> f64 {
    distance(values, &vec![0.0; values.len()])
}

#[test]
fn every_parameter_gets_the_gradient_of_the_plain_definitions() -> Result<()> {
    for (name, model) in models(SHAPE, 3)? {
        let fast = gradients(&*model, Tape::recording());
        let plain = Kernels::Plain.scope(|| gradients(&*model, Tape::recording()))?;
        // Some are zero in exact arithmetic.
        let floor = 1e-6 * plain.iter().map(|it| size(it)).fold(0.0, f64::max);
        for ((fast, plain), parameter) in
            fast.iter().zip(&plain).zip(model.parameters().trainable())
        {
            assert!(
                distance(fast, plain) <= 1e-3 * size(plain) + floor,
                "{name}: {}",
                parameter.name
            );
        }
    }
    Ok(())
}

#[test]
fn recomputing_changes_no_gradient_even_with_dropout() -> Result<()> {
    for (name, model) in models(SHAPE, 4)? {
        let [kept, again] =
            [false, true].map(|it| gradients(&*model, Tape::recording().recomputing(it)).concat());
        // The terms of a value that several blocks take are added in another order.
        assert!(distance(&kept, &again) <= 1e-6 * size(&kept), "{name}");
    }
    Ok(())
}

#[test]
fn an_example_does_not_depend_on_its_batch_and_silence_stays_finite() -> Result<()> {
    for (name, model) in models(SHAPE, 5)? {
        let last = mixture().narrow(0, 1, 1)?;
        let both = model.separate(&Tensor::cat(&[last.zeros_like()?, last.clone()], 0)?)?;
        assert_eq!(both.dims(), [2, 3, 2, 1111], "{name}");
        assert!(elements(&both).iter().all(|it| it.is_finite()), "{name}");
        assert!(elements(&both.narrow(0, 1, 1)?) == elements(&model.separate(&last)?), "{name}");

        let train = |mixture: &Tensor, keys: &[u64]| {
            model
                .forward(&Tape::recording().with_examples(keys).trace(mixture)?)
                .map(|it| it.detach())
        };
        let alone = elements(&train(&last, &[6])?);
        assert!(elements(&train(&mixture(), &[5, 6])?.narrow(0, 1, 1)?) == alone, "{name}");
        let has_dropout = !["scnet", "hdemucs"].contains(&name);
        assert_eq!(elements(&train(&last, &[7])?) != alone, has_dropout, "{name}");
    }
    Ok(())
}

#[test]
fn a_stem_keeps_its_sound_when_its_weights_move_to_other_stems() -> Result<()> {
    let names = |all: &[&str]| Vec::from_iter(all.iter().map(|it| it.to_string()));
    let (from, to) = (names(&["a", "b", "c"]), names(&["c", "new"]));
    let others = models(SeparatorShape::new(SHAPE.channels, 2, SHAPE.chunk_samples), 7)?;
    for ((name, old), (_, new)) in models(SHAPE, 6)?.into_iter().zip(others) {
        let mut weights = old.parameters().weights();
        for part in new.stem_weights() {
            part.rearrange(&mut weights, &from, &to, new.parameters())?;
        }
        new.parameters().load(&weights).unwrap();
        let before = elements(&old.separate(&mixture())?.narrow(1, 2, 1)?);
        let after = elements(&new.separate(&mixture())?.narrow(1, 0, 1)?);
        assert!(distance(&before, &after) <= 1e-5 * size(&before), "{name}");
    }
    Ok(())
}

#[test]
fn every_matrix_takes_an_adapter_and_the_model_keeps_its_loss_and_blend() -> Result<()> {
    let mut config = LoraConfig::default();
    (config.targets, config.rank, config.dropout) = (vec!["*".into()], 2, 0.2);
    for ((name, network), (_, plain)) in models(SHAPE, 8)?.into_iter().zip(models(SHAPE, 8)?) {
        let lora = Lora::new(network, &config, 0)?;
        assert!(lora.own_loss() == plain.own_loss() && lora.blend() == plain.blend(), "{name}");
        for up in lora.parameters().iter().filter(|it| it.name.ends_with("lora_B")) {
            up.var.set(&(random(up.var.dims(), 2) * 0.1)?)?;
        }
        let [kept, again] =
            [false, true].map(|it| gradients(&lora, Tape::recording().recomputing(it)).concat());
        assert!(distance(&kept, &again) <= 1e-6 * size(&kept), "{name}");
        let merged = merge_own_adapters(lora.parameters().weights(), name.as_ref())?;
        plain.parameters().load(&merged).unwrap();
        let [adapted, merged] = [lora.separate(&mixture())?, plain.separate(&mixture())?];
        assert!(elements(&adapted) == elements(&merged), "{name}");
    }
    Ok(())
}

#[test]
fn any_settings_are_either_refused_by_name_or_run() {
    let (mut rng, mut built) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..150 {
        let mut pick = |values: &[usize]| values[rng.usize(..values.len())];
        let shape = SeparatorShape::new(2, 1, pick(&[60, 257, 300]));
        let (mut demucs, mut scnet, mut hybrid) =
            (tiny_htdemucs(), tiny_scnet(), HDemucsConfig::default());
        let own = &mut demucs.network;
        (own.nfft, own.depth, own.stride) =
            (pick(&[32, 64, 96, 128, 256]), pick(&[1, 2, 3, 4]), pick(&[2, 4]));
        (own.kernel_size, own.norm_starts) =
            (pick(&[2 * own.stride, 2 * own.stride, 3, 5]), pick(&[0, 1, 4]));
        (own.time_stride, own.channels_time) = (pick(&[1, 2, 3]), Some(pick(&[0, 0, 8])));
        hybrid.network = own.clone();
        (demucs.num_subbands, demucs.t_layers) = (pick(&[1, 1, 2, 3]), pick(&[0, 2]));
        (scnet.nfft, scnet.hop_size) = (pick(&[16, 64, 256]), pick(&[7, 16]));
        (scnet.win_size, scnet.band_kernel[1]) = (scnet.nfft, pick(&[2, 4, 5, 8]));
        let model: Result<Box<dyn Separator>> = match pick(&[0, 1, 2]) {
            0 => Demucs::hybrid_transformer(&demucs, shape, 0, &Device::Cpu)
                .map(|it| Box::new(it) as _),
            1 => Demucs::hybrid(&hybrid, shape, 0, &Device::Cpu).map(|it| Box::new(it) as _),
            _ => Scnet::new(&scnet, shape, 0, &Device::Cpu).map(|it| Box::new(it) as _),
        };
        match model.map(|it| it.separate(&random(&[1, 2, shape.chunk_samples], 0))) {
            Ok(Ok(stems)) if stems.dims() == [1, 1, 2, shape.chunk_samples] => built += 1,
            Err(
                consort_models::Error::Setting { .. } | consort_models::Error::ChunkSize { .. },
            ) => {}
            other => panic!("{other:?} for {shape:?}, {demucs:?}, {scnet:?}"),
        }
    }
    assert!(built >= 20, "{built}");
}
