//! Files that are written a block at a time.

use std::fs;

use consort_data::{AudioFormat, AudioWriter, FileType};
use ndarray::{Axis, array, s};
use tempfile::tempdir;

use crate::{MONO, STEREO, assert_refused, decode, sweep, write_level};

#[test]
fn every_type_reads_back_to_half_of_its_last_bit() {
    let folder = tempdir().unwrap();
    for (file_type, bits) in [
        (FileType::WavFloat, 64),
        (FileType::Wav24, 24),
        (FileType::Wav16, 16),
        (FileType::Flac24, 24),
        (FileType::Flac16, 16),
    ] {
        for (channels, frames) in [(1, 1), (1, 4097), (2, 20_001)] {
            let audio = sweep(8000, frames + 1).slice_move(s![..channels, 1..]);
            let path = folder.path().join("out").with_extension(file_type.extension());
            let format = AudioFormat { channels, ..MONO };
            let mut writer = AudioWriter::create(&path, file_type, format, frames as u64).unwrap();
            audio.axis_chunks_iter(Axis(1), 17_000).for_each(|it| writer.write(it).unwrap());
            writer.finish().unwrap();

            let found = decode(&path).unwrap();
            assert_eq!(found.dim(), audio.dim());
            assert!(
                (found - audio).iter().all(|it| it.abs() <= 0.5f32.powi(bits)),
                "{file_type:?}"
            );
            if file_type.extension() == "wav" {
                assert_eq!(hound::WavReader::open(&path).unwrap().duration(), frames as u32);
            }
        }
    }
}

#[test]
fn integers_clip_and_tell_of_it() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("loud.wav");
    let mut writer = AudioWriter::create(&path, FileType::Wav16, MONO, 2).unwrap();
    writer.write(array![[1.5, -2.0]].view()).unwrap();
    assert_eq!(writer.clipped_peak(), Some(2.0));
    writer.finish().unwrap();
    assert_eq!(decode(&path).unwrap(), array![[32_767.0 / 32_768.0, -1.0]]);
}

#[test]
fn an_unfinished_file_leaves_the_earlier_one_and_nothing_else() {
    let folder = tempdir().unwrap();
    let path = write_level(folder.path(), "stem.wav", 0.25, 3);
    let create = || AudioWriter::create(&path, FileType::WavFloat, STEREO, 10);
    let mut writer = create().unwrap();
    writer.write(sweep(8000, 6).view()).unwrap();
    assert_refused(create().map(drop), &["stem.wav", "another process"]);
    assert_refused(writer.write(sweep(8000, 6).view()), &["stem.wav", "no room"]);
    assert_refused(writer.finish(), &["stem.wav", "last 4 frames"]);
    assert_eq!(decode(&path).unwrap(), array![[0.25, 0.25, 0.25]]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
