//! No command overwrites a file of the user's.

use std::fs;

use crate::{
    pretraining,
    project::{Project, TRAIN},
    speech, voice,
};

/// `(line, out, file, other)`: `line --out out` writes `file` last, and `other --out out` would write the same file
/// from a different input.
type Case<'a> = (&'a str, &'a str, &'a str, &'a str);

#[track_caller]
fn check(project: &Project, cases: &[Case]) {
    for &(line, out, file, other) in cases {
        let [line, other] = [line, other].map(|line| format!("{line} --out {out}"));
        fs::create_dir_all(project.path(file).parent().unwrap()).unwrap();
        fs::write(project.path(file), "mine").unwrap();
        let before = project.files("");
        project.is_refused(&line, &[file, "Consort did not write it", "--overwrite"]);
        assert!(project.files("") == before, "{line} wrote before it was refused");

        project.succeed(&format!("{line} --overwrite"));
        project.succeed(&line);
        let made = project.files("");
        assert_ne!(made[file], b"mine");
        project.is_refused(&other, &["made from another input"]);
        assert!(project.files("") == made, "{other} wrote before it was refused");
    }
}

/// Trains two identical runs, in the folders `run` and `second`.
fn train_twice(project: &Project, line: &str) {
    for out in ["run", "second"] {
        project.succeed(&format!("{line} --out {out} --set train.steps=2"));
    }
}

#[test]
fn the_commands_of_separation() {
    let project = Project::new();
    train_twice(&project, TRAIN.trim_end_matches("--out run"));
    project.write_tone("a/song.wav", 0.2, 8000, 2);
    project.write_tone("b/song.wav", 0.3, 8000, 2);
    let augment = "augment tiny.yaml --count 1";
    check(
        &project,
        &[
            ("separate run a/song.wav", "stems", "stems/song/high.wav", "separate run b/song.wav"),
            ("validate run", "scored", "scored/results.txt", "validate run --valid train"),
            ("export run", "m.ckpt", "m.yaml", "export second"),
            ("export run", "n.safetensors", "n.safetensors", "export second"),
            ("ensemble a/song.wav b/song.wav", "e.wav", "e.wav", "ensemble a/song.wav a/song.wav"),
            ("replay run --step 1", "again", "again/2/mixture.wav", "replay run --step 2"),
            ("report run second", "page.html", "page.html", "report second"),
            (
                &format!("{augment} --data train"),
                "heard",
                "heard/1/after/low.wav",
                &format!("{augment} --data valid"),
            ),
            (
                &format!("{augment} --input a/song.wav"),
                "one",
                "one/1/after.wav",
                &format!("{augment} --input b/song.wav"),
            ),
        ],
    );
    for line in [
        "ensemble a/song.wav b/song.wav --out a/../b/song.wav",
        "separate run a/song.wav --out a --name {file_name}_{stem} a/song_low.wav",
        "export m.ckpt --config m.yaml --out m.pt",
    ] {
        project.write_tone("a/song_low.wav", 0.4, 8000, 2);
        project.is_refused(&format!("{line} --overwrite"), &["one of the command's inputs"]);
    }
    project.is_refused("export run --out m.onnx", &["m.onnx", ".safetensors"]);
    project.is_refused(
        "export run --out run/checkpoints/step-2/model.safetensors --overwrite",
        &["checkpoint"],
    );
}

#[test]
fn the_commands_of_speech() {
    let project = speech::project();
    train_twice(&project, "train speech.toml --data clips");
    let speak = "speak run --vocoder none --reference clips/3.wav --reference-text abc --text";
    check(
        &project,
        &[
            (&format!("{speak} cab"), "said.wav", "said.wav", &format!("{speak} bca")),
            ("export run", "m.safetensors", "m.yaml", "export second"),
        ],
    );
    project.is_refused(&format!("{speak} cab --out clips/3.wav --overwrite"), &["inputs"]);
    project.is_refused(&format!("{speak} cab --out said.ogg"), &["said.ogg", ".wav"]);
    project.is_refused("export run --out m.pt", &[".safetensors"]);
}

#[test]
fn the_commands_of_voice_conversion() {
    let project = voice::project();
    project.succeed("store clips --encoder encoder --layer 2 --out store");
    train_twice(&project, "train vocoder.toml --data store");
    let [first, second] =
        ["c6", "b5"].map(|clip| format!("convert run clips/{clip}.wav --target store"));
    check(
        &project,
        &[
            (&first, "new.wav", "new.wav", &second),
            ("export run", "g_2.pt", "g_2.json", "export second"),
        ],
    );
    project.is_refused(&format!("{first} --out clips/c6.wav --overwrite"), &["inputs"]);
    project.is_refused(&format!("{first} --out clips/a1.wav --overwrite"), &["inputs"]);
    project.is_refused(&format!("{first} --out new.ogg"), &["new.ogg", ".wav"]);
    project.is_refused("export run --out g.safetensors", &["PyTorch"]);
}

#[test]
fn the_commands_of_pretraining() {
    let project = pretraining::project();
    train_twice(&project, "train frontend.cfg workers.cfg run.toml --data clips");
    project.write_tone_of("5.wav", 3000, 0.9);
    check(
        &project,
        &[
            ("embed run clips/5.wav", "features", "features/5.npy", "embed run 5.wav"),
            ("export run", "FE.ckpt", "FE.cfg", "export second"),
        ],
    );
    fs::write(project.path("clips/film.webm"), b"\x1a\x45\xdf\xa3 and more").unwrap();
    project.is_refused("embed run clips --out all", &["film.webm"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_fails_an_export_and_a_retry_works() {
    let project = Project::new();
    project.succeed(TRAIN);
    for line in
        ["export run --out m.ckpt", "export run --out m.safetensors", "validate run --out scored"]
    {
        let before = project.files("");
        let outcome = project.run_with_small_disk(line);
        assert!(
            outcome.status == Some(1) && outcome.stderr.contains("make room"),
            "{}",
            outcome.stderr
        );
        assert!(project.files("") == before);
        project.succeed(line);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_name_that_is_not_utf_8_works_or_is_refused() {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

    let project = Project::new();
    for (line, status) in
        [(TRAIN.trim_end_matches("run"), 0), ("train tiny.yaml --data train --json --out", 2)]
    {
        let mut command = project.command(line);
        assert_eq!(
            command.arg(OsStr::from_bytes(b"caf\xe9")).output().unwrap().status.code(),
            Some(status)
        );
    }
}
