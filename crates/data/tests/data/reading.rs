//! Files decode to their signal, and a span equals that span of the whole.

use std::fs;

use consort_data::{AudioFile, AudioFormat, Key, resample};
use ndarray::{Array2, array, s};
use tempfile::tempdir;

use crate::{MONO, STEREO, assert_refused, decode, fixture, signal_to_error_db, sweep, write};

#[track_caller]
pub(crate) fn check_spans(file: &AudioFile, format: AudioFormat) {
    let whole = file.read_all(format).unwrap();
    let total = whole.ncols();
    assert_eq!(total as u64, file.frames_at(format.sample_rate));
    let edges = [0, 1, 575, 576, 1152, total - 3000, total - 1500, total - 1, total, total + 9];
    let random = (0..20).map(|slot| Key::new(0, 1, slot).value() as usize % total);
    for start in edges.into_iter().chain(random) {
        let part = whole.slice(s![.., start.min(total)..(start + 3000).min(total)]);
        let mut expected = Array2::zeros((format.channels, 3000));
        expected.slice_mut(s![.., ..part.ncols()]).assign(&part);
        let found = file.read(format, start as u64, 3000).unwrap();
        assert!(found == expected, "{:?} as {format:?} at {start}", file.path());
        assert!(found.is_standard_layout());
    }
}

#[test]
fn formats_decode_to_the_signal_without_delay() {
    // A shift by one frame gives about 20 dB at 44.1 kHz, and less at the lower rates.
    for (name, sample_rate, frames, least_db) in [
        ("sweep.flac", 8000, 12_001, 80.0),
        ("sweep.ogg", 44_100, 66_151, 24.0),
        ("sweep.mp3", 44_100, 66_151, 24.0),
        ("sweep-22k-vbr.mp3", 22_050, 33_076, 24.0),
    ] {
        let file = AudioFile::open(fixture(name)).unwrap();
        assert_eq!(file.format(), AudioFormat { sample_rate, channels: 2 }, "{name}");
        assert_eq!(file.frames(), frames as u64, "{name}");
        let audio = file.read_all(file.format()).unwrap();
        let db = signal_to_error_db(audio.view(), sweep(sample_rate, frames).view());
        assert!(db > least_db, "{name}: {db} dB");
    }
}

#[test]
fn an_mp3_without_a_length_is_counted_and_keeps_its_unrecorded_delay() {
    const LAME_DELAY: usize = 1105;
    let audio = decode(&fixture("sweep-no-xing.mp3")).unwrap();
    assert_eq!(audio.ncols(), (72_001 + LAME_DELAY).next_multiple_of(1152));
    let signal = audio.slice(s![.., LAME_DELAY..LAME_DELAY + 72_001]);
    assert!(signal_to_error_db(signal, sweep(48_000, 72_001).view()) > 24.0);
}

#[test]
fn spans_equal_the_whole() {
    let folder = tempdir().unwrap();
    let wav = write(folder.path(), "sweep.wav", &sweep(8000, 12_001), 8000);
    let lossy = ["sweep.ogg", "bursts.ogg", "sweep.mp3", "sweep-22k-vbr.mp3", "sweep-no-xing.mp3"];
    for path in lossy.map(fixture).into_iter().chain([fixture("sweep.flac"), wav]) {
        let file = AudioFile::open(path).unwrap();
        check_spans(&file, file.format());
        check_spans(&file, AudioFormat { sample_rate: 16_000, channels: 1 });
    }
}

#[test]
fn reading_at_another_rate_is_resampling() {
    let file = AudioFile::open(fixture("sweep.flac")).unwrap();
    let expected = resample(file.read_all(STEREO).unwrap().view(), 8000, 11_025).unwrap();
    assert_eq!(file.read_all(AudioFormat { sample_rate: 11_025, ..STEREO }).unwrap(), expected);
}

#[test]
fn a_flac_without_a_length_is_counted() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("piped.flac");
    let mut bytes = fs::read(fixture("sweep.flac")).unwrap();
    // The low 32 bits of STREAMINFO's frame count.
    bytes[22..26].fill(0);
    fs::write(&path, bytes).unwrap();
    assert_eq!(decode(&path).unwrap(), decode(&fixture("sweep.flac")).unwrap());
}

#[test]
fn integer_wav_is_scaled_to_one() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("integer.wav");
    for bits_per_sample in [8, 16, 24, 32] {
        let sample_format = hound::SampleFormat::Int;
        let spec =
            hound::WavSpec { channels: 2, sample_rate: 8000, bits_per_sample, sample_format };
        let mut writer = hound::WavWriter::create(&path, spec).unwrap();
        for quarters in [-4, 2, 0, 1] {
            writer.write_sample(quarters << (bits_per_sample - 3)).unwrap();
        }
        writer.finalize().unwrap();
        assert_eq!(decode(&path).unwrap(), array![[-1.0, 0.0], [0.5, 0.25]]);
    }
}

#[test]
fn channels_are_repeated_averaged_or_dropped() {
    let folder = tempdir().unwrap();
    let read = |audio: Array2<f32>, format| {
        AudioFile::open(write(folder.path(), "a.wav", &audio, 8000))?.read_all(format)
    };
    let three = array![[1.0, 2.0], [3.0, 4.0], [5.0, 9.0]];
    assert_eq!(read(array![[1.0, 2.0]], STEREO).unwrap(), array![[1.0, 2.0], [1.0, 2.0]]);
    assert_eq!(read(three.clone(), MONO).unwrap(), array![[3.0, 5.0]]);
    assert_eq!(read(three.clone(), STEREO).unwrap(), array![[1.0, 2.0], [3.0, 4.0]]);
    let six = AudioFormat { channels: 6, ..STEREO };
    assert_refused(read(three, six), &["a.wav", "has 3 channels, but 6"]);
}
