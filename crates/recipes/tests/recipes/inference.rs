//! Streaming separation and ensembling, compared with in-memory reference implementations.

use std::path::Path;

use candle_core::Device;
use consort_data::{AudioFile, Key, resample, write_wav};
use consort_dist::Solo;
use consort_recipes::{
    config::Layer,
    separation::{self, Config, EnsembleOptions, Model, SeparateOptions},
};
use ndarray::{Array, Array2, Array3, Axis, Dimension, Zip, concatenate, s};
use tempfile::tempdir;

const TINY: &str = "audio.sample_rate=8000 audio.chunk_size=8160 model.n_fft=64 model.hop_length=32 \
    model.dim_f=8 model.num_subbands=1 model.num_scales=1 model.num_blocks_per_scale=1 \
    model.num_channels=4 model.growth=4 stems.names=other,vocals";

fn model(assignments: &str) -> Model {
    let words = |text: &str| Layer::assignments(&Vec::from_iter(text.split_whitespace())).unwrap();
    let config = Config::for_inference(&[words(TINY), words(assignments)]).unwrap();
    Model::new(&config.into_config(), &Device::Cpu).unwrap()
}

fn noise(seed: u64, frames: usize) -> Array2<f32> {
    Array2::from_shape_fn((2, frames), |(channel, frame)| {
        (Key::new(seed, 0, 0).index(2 * frame + channel).value() >> 48) as f32 / 65_536.0 - 0.4
    })
}

fn read(path: &Path) -> Array2<f32> {
    let file = AudioFile::open(path).unwrap();
    file.read_all(file.format()).unwrap()
}

#[track_caller]
fn assert_close<D: Dimension>(found: &Array<f32, D>, expected: &Array<f32, D>) {
    let peak = |audio: &Array<f32, D>| audio.fold(0.0, |peak, it| it.abs().max(peak));
    let (error, level) = (peak(&(found - expected)), peak(expected));
    assert!(found.iter().all(|it| it.is_finite()) && error < 1e-5 * level, "{error} of {level}");
}

#[test]
fn a_long_file_gives_the_stems_of_the_whole_song_at_any_batch_size() {
    let (folder, mut options) = (tempdir().unwrap(), SeparateOptions::default());
    let (song, inputs) = (noise(0, 800_001), [folder.path().join("song.wav")]);
    write_wav(&inputs[0], song.view(), 11_025).unwrap();
    let settings = "inference.bigshifts=2 inference.normalize=true";
    let whole = model(settings).separate(resample(song.view(), 11_025, 8000).unwrap().view());
    let vocals = resample(whole.unwrap().index_axis(Axis(0), 1), 8000, 11_025).unwrap();
    let vocals = vocals.slice_move(s![.., ..song.ncols()]);

    options.instrumental = true;
    for batch_size in [1, 19] {
        let model = model(&format!("{settings} inference.batch_size={batch_size}"));
        separation::separate_files(&model, &inputs, folder.path(), &options, &Solo, |_| ())
            .unwrap();
        assert!(read(&folder.path().join("song/vocals.wav")) == vocals, "{batch_size}");
        assert!(read(&folder.path().join("song/instrumental.wav")) == &song - &vocals);
    }
}

#[test]
fn separating_several_chunks_at_once_changes_no_bit_in_any_precision() {
    let song = noise(9, 70_001);
    let stems = ["f32", "bf16", "int8"].map(|precision| {
        let model = model(&format!("inference.bigshifts=2 inference.precision={precision}"));
        let [one, many] = [1, 24]
            .map(|cores| consort_ops::split_for(cores, || model.separate(song.view()).unwrap()));
        assert!(one == many, "{precision}");
        one
    });
    let norm = |audio: &Array3<f32>| audio.pow2().sum().sqrt();
    for rounded in &stems[1..] {
        let error = norm(&(rounded - &stems[0])) / norm(&stems[0]);
        assert!(error > 1e-5 && error < 0.05, "{error}");
    }
}

#[test]
fn test_time_augmentation_is_the_mean_of_three_separations() {
    let (song, plain) = (noise(1, 20_000), model(""));
    let swapped = plain.separate(song.slice(s![..;-1, ..])).unwrap().slice_move(s![.., ..;-1, ..]);
    let negated = plain.separate((-&song).view()).unwrap();
    let expected = (plain.separate(song.view()).unwrap() + swapped - negated) / 3.0;
    assert_close(&model("inference.tta=true").separate(song.view()).unwrap(), &expected);
}

#[test]
fn bigshifts_average_over_circular_shifts_of_the_song() {
    let (song, plain) = (noise(2, 70_001), model(""));
    let mut expected = Array3::zeros((2, 2, song.ncols()));
    for shift in [0, 23_333, 46_666] {
        let (head, tail) = song.view().split_at(Axis(1), song.ncols() - shift);
        let stems = plain.separate(concatenate![Axis(1), tail, head].view()).unwrap();
        let (tail, head) = stems.view().split_at(Axis(2), shift);
        expected += &(concatenate![Axis(2), head, tail] / 3.0);
    }
    assert_close(&model("inference.bigshifts=3").separate(song.view()).unwrap(), &expected);
}

#[test]
fn normalising_is_undone_on_each_stem_and_leaves_silence_finite() {
    let (song, normalising) = (noise(3, 20_000), model("inference.normalize=true"));
    let mono = song.mean_axis(Axis(0)).unwrap();
    let (mean, deviation) = (mono.mean().unwrap(), mono.std(0.0));
    let stems = model("").separate(((&song - mean) / deviation).view()).unwrap();
    assert_close(&normalising.separate(song.view()).unwrap(), &(stems * deviation + mean));

    for frames in [0, 1, 100] {
        let stems = normalising.separate(Array2::zeros((2, frames)).view()).unwrap();
        assert!(stems.dim().2 == frames && stems.iter().all(|sample| sample.is_finite()));
    }
}

fn ensemble(stems: &[&Array2<f32>], method: &str, weights: &[f32]) -> Array2<f32> {
    let (folder, mut options) = (tempdir().unwrap(), EnsembleOptions::default());
    let inputs = Vec::from_iter((0..stems.len()).map(|it| folder.path().join(format!("{it}.wav"))));
    inputs.iter().zip(stems).for_each(|(path, stem)| write_wav(path, stem.view(), 8000).unwrap());
    (options.method, options.weights) = (method.parse().unwrap(), weights.to_vec());
    separation::ensemble(&inputs, &folder.path().join("out.wav"), &options).unwrap();
    read(&folder.path().join("out.wav"))
}

#[test]
fn ensembles_of_samples_follow_their_definitions() {
    let [a, b, c] = [4, 5, 6].map(|seed| noise(seed, 3000));
    let apply = |rule: fn([f32; 3]) -> f32| {
        Zip::from(&a).and(&b).and(&c).map_collect(|&a, &b, &c| rule([a, b, c]))
    };
    fn ranked(mut values: [f32; 3], by: fn(f32) -> f32) -> [f32; 3] {
        values.sort_by(|a, b| by(*a).total_cmp(&by(*b)));
        values
    }
    for (method, weights, expected) in [
        ("avg_wave", &[1.0, 2.0, 5.0][..], apply(|[a, b, c]| (a + 2.0 * b + 5.0 * c) / 8.0)),
        ("median_wave", &[], apply(|values| ranked(values, |it| it)[1])),
        ("min_wave", &[], apply(|values| ranked(values, f32::abs)[0])),
        ("max_wave", &[], apply(|values| ranked(values, f32::abs)[2])),
    ] {
        assert_close(&ensemble(&[&a, &b, &c], method, weights), &expected);
    }
}

#[test]
fn ensembles_of_spectra_choose_bin_by_bin_and_leave_no_seams() {
    for frames in [1, 1025, 140_001] {
        let [a, b] = [7, 8].map(|seed| noise(seed, frames));
        let [quiet, loud] = [0.5, -2.0].map(|gain| &a * gain);
        assert_close(&ensemble(&[&a, &b], "avg_fft", &[3.0, 1.0]), &((&a * 3.0 + b) / 4.0));
        assert_close(&ensemble(&[&a, &quiet, &loud], "min_fft", &[]), &quiet);
        assert_close(&ensemble(&[&a, &quiet, &loud], "max_fft", &[]), &loud);
        assert_close(&ensemble(&[&a, &quiet, &loud], "median_fft", &[]), &quiet);
    }
    let [low, high] = [0.3, 2.0].map(|radians| {
        Array2::from_shape_fn((1, 9000), |(_, frame)| f64::sin(radians * frame as f64) as f32)
    });
    let inner = |audio: Array2<f32>| audio.slice_move(s![.., 2048..6000]);
    assert_close(&inner(ensemble(&[&low, &high], "max_fft", &[])), &inner(low + high));
}
