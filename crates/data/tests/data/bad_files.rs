//! Broken files are read as far as they are right, or refused by name.

use std::fs;
use std::ops::Range;

use consort_data::{AudioFile, AudioFormat, Key, write_wav};
use ndarray::{Array2, s};
use tempfile::tempdir;

use crate::reading::check_spans;
use crate::{STEREO, assert_refused, decode, fixture, sweep, write};

/// The bytes of each page of an Ogg file.
fn ogg_pages(bytes: &[u8]) -> Vec<Range<usize>> {
    let mut starts: Vec<_> =
        (0..bytes.len()).filter(|&i| bytes[i..].starts_with(b"OggS")).collect();
    starts.push(bytes.len());
    starts.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

fn shift_ogg_timestamp(page: &mut [u8], frames: u64) {
    let timestamp = u64::from_le_bytes(page[6..14].try_into().unwrap()) + frames;
    page[6..14].copy_from_slice(&timestamp.to_le_bytes());
    page[22..26].fill(0);
    let checksum = page.iter().fold(0u32, |sum, &byte| {
        (0..8)
            .fold(sum ^ (u32::from(byte) << 24), |sum, _| (sum << 1) ^ ((sum >> 31) * 0x04c1_1db7))
    });
    page[22..26].copy_from_slice(&checksum.to_le_bytes());
}

#[test]
fn what_is_not_audio_is_named() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("song.wav");
    assert_refused(AudioFile::open(&path), &["cannot open", "song.wav"]);
    assert_refused(AudioFile::open(folder.path()), &["not a regular file"]);
    fs::write(&path, "").unwrap();
    assert_refused(AudioFile::open(&path), &["song.wav", "is empty"]);
    fs::write(&path, "<html>Not found</html>").unwrap();
    assert_refused(AudioFile::open(&path), &["song.wav", "not readable as audio", "convert it"]);
}

#[test]
fn a_sample_that_is_not_finite_is_named_with_its_place() {
    let folder = tempdir().unwrap();
    for (sample, name) in [(f32::NAN, "NaN"), (f32::INFINITY, "inf")] {
        let mut audio = sweep(8000, 8000);
        audio[[1, 4000]] = sample;
        let file = AudioFile::open(write(folder.path(), "bad.wav", &audio, 8000)).unwrap();
        assert_refused(file.read(STEREO, 3000, 2000), &["bad.wav", name, "frame 4000 (0.50 s)"]);
        assert_eq!(file.read(STEREO, 0, 4000).unwrap(), audio.slice(s![.., ..4000]));
    }
}

#[test]
fn a_file_cut_short_gives_what_it_has() {
    let folder = tempdir().unwrap();
    let wav = write(folder.path(), "sweep.wav", &sweep(8000, 12_001), 8000);
    let cut = folder.path().join("cut");
    for path in [wav, fixture("sweep.flac"), fixture("sweep.ogg"), fixture("sweep.mp3")] {
        let (bytes, whole) = (fs::read(&path).unwrap(), decode(&path).unwrap());
        fs::write(&cut, &bytes[..bytes.len() * 3 / 4 + 1]).unwrap();
        let part = decode(&cut).unwrap();
        assert!((whole.ncols() / 3..whole.ncols()).contains(&part.ncols()), "{path:?}");
        assert!(part == whole.slice(s![.., ..part.ncols()]), "{path:?}");
        let file = AudioFile::open(&cut).unwrap();
        check_spans(&file, file.format());
    }
}

#[test]
fn a_hole_is_an_error_and_not_a_shift() {
    let folder = tempdir().unwrap();
    for name in ["sweep.flac", "sweep.ogg"] {
        let mut bytes = fs::read(fixture(name)).unwrap();
        let place = bytes.len() * 3 / 4;
        bytes[place] ^= 0xff;
        fs::write(folder.path().join(name), bytes).unwrap();
        assert_refused(decode(&folder.path().join(name)), &[name, "is damaged at frame"]);
    }
}

#[test]
fn ogg_pages_stamped_late_stay_in_place() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("jitter.ogg");
    let mut bytes = fs::read(fixture("bursts.ogg")).unwrap();
    for page in &ogg_pages(&bytes)[3..12] {
        shift_ogg_timestamp(&mut bytes[page.clone()], 448);
    }
    fs::write(&path, bytes).unwrap();
    assert!(decode(&path).unwrap() == decode(&fixture("bursts.ogg")).unwrap());
    let file = AudioFile::open(&path).unwrap();
    check_spans(&file, file.format());
}

#[test]
fn forms_that_would_be_misread_are_refused() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("odd");
    let ogg = fs::read(fixture("sweep.ogg")).unwrap();
    fs::write(&path, ogg.repeat(2)).unwrap();
    assert_refused(AudioFile::open(&path), &["odd", "chained"]);

    let mp3 = fs::read(fixture("sweep-no-xing.mp3")).unwrap();
    fs::write(&path, [b"RF64\xff\xff\xff\xffWAVE", &mp3[..]].concat()).unwrap();
    assert_refused(AudioFile::open(&path), &["odd", "RF64 is not supported"]);

    // 16 frames of 32-bit stereo at 8 kHz, which ffmpeg cannot encode.
    let stream_info = b"fLaC\x80\0\0\x22\0\x10\0\x10\0\0\0\0\0\0\x01\xf4\x03\xf0\0\0\0\x10";
    let frame_header = [0xff, 0xf8, 0x60, 0x10, 0x00, 0x0f, 0x65];
    fs::write(&path, [&stream_info[..], &[0; 16], &frame_header, &[0; 12]].concat()).unwrap();
    assert_refused(AudioFile::open(&path), &["odd", "stereo FLAC is supported below 32 bits"]);
}

#[test]
fn a_file_that_changes_after_opening_is_named() {
    let folder = tempdir().unwrap();
    let file = AudioFile::open(write(folder.path(), "a.wav", &sweep(8000, 9000), 8000)).unwrap();
    write(folder.path(), "a.wav", &sweep(8000, 100), 8000);
    assert_refused(file.read(STEREO, 5000, 10), &["a.wav", "frame 5000"]);
    write(folder.path(), "a.wav", &sweep(8000, 9000), 16_000);
    assert_refused(file.read(STEREO, 5000, 10), &["a.wav", "has changed"]);
}

#[test]
fn garbled_files_give_finite_audio_or_a_named_error() {
    let folder = tempdir().unwrap();
    let wav = write(folder.path(), "sweep.wav", &sweep(8000, 3000), 8000);
    let garbled = folder.path().join("garbled");
    for path in [wav, fixture("sweep.flac"), fixture("sweep.ogg"), fixture("sweep-22k-vbr.mp3")] {
        let original = fs::read(path).unwrap();
        for case in 0..150 {
            let draw = |i| Key::new(0, 1, case).index(i).value() as usize;
            let mut bytes = original.clone();
            match case % 3 {
                0 => bytes.truncate(draw(0) % original.len()),
                1 => bytes[draw(0) % 80] = draw(1) as u8,
                _ => (0..5).for_each(|i| bytes[draw(i) % original.len()] = draw(5 + i) as u8),
            }
            fs::write(&garbled, bytes).unwrap();
            let read_middle = |file: AudioFile| file.read(STEREO, file.frames_at(8000) / 2, 1000);
            for result in [decode(&garbled), AudioFile::open(&garbled).and_then(read_middle)] {
                match result {
                    Ok(audio) => assert!(audio.iter().all(|sample| sample.is_finite())),
                    error => assert_refused(error, &["garbled"]),
                }
            }
        }
    }
}

#[test]
fn impossible_requests_are_refused() {
    let file = AudioFile::open(fixture("sweep.flac")).unwrap();
    assert_refused(file.read_all(AudioFormat { sample_rate: 0, ..STEREO }), &["sample rate is 0"]);
    assert_refused(file.read_all(AudioFormat { channels: 0, ..STEREO }), &["channels is 0"]);
    assert_refused(file.read(STEREO, 0, usize::MAX), &["sweep.flac", "do not fit in memory"]);
    assert_eq!(file.read(STEREO, u64::MAX, 2).unwrap(), Array2::<f32>::zeros((2, 2)));

    let folder = tempdir().unwrap();
    let (path, audio) = (folder.path().join("absent/out.wav"), sweep(8000, 2000));
    assert_refused(write_wav(&path, audio.view(), 8000), &["cannot write", "out.wav"]);
    assert_refused(write_wav(&path, audio.t(), 8000), &["out.wav", "channels by frames"]);
}
