//! The demo: synthesise songs, train on them for about a minute, and separate one that is new.

mod instruments;
pub(crate) mod songs;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;

use crate::consort::{Binary, output_of, workspace};

const DEFAULT_OUT: &str = "runs/demo";
const SAMPLE_RATE: u32 = 16_000;

/// Whether `consort train` would find neither a config nor data in these arguments.
pub(crate) fn is_wanted(arguments: &[OsString]) -> bool {
    let mut arguments = arguments.iter().map(|argument| argument.to_string_lossy());
    while let Some(argument) = arguments.next() {
        let (flag, value) =
            argument.split_once('=').map_or((&*argument, None), |(f, v)| (f, Some(v.into())));
        match flag {
            "--json" | "--init-partial" => {}
            "--out" | "--set" | "--model" | "--init" | "--devices" | "--device" => {
                if value
                    .or_else(|| arguments.next())
                    .is_none_or(|value| value.starts_with("data.train"))
                {
                    return false;
                }
            }
            _ => return false,
        }
    }
    true
}

pub(crate) fn run(arguments: &[OsString]) -> Result<ExitCode> {
    let binary = Binary::build()?;
    let given_out = out_of(arguments);
    let out = given_out.clone().unwrap_or_else(|| DEFAULT_OUT.into());
    let [train, valid, separated] =
        ["demo-songs/train", "demo-songs/valid", "separated"].map(|name| out.join(name));

    eprintln!("synthesising songs in {}", out.join("demo-songs").display());
    let stems = songs::INSTRUMENTS.map(String::from);
    songs::write(&train, 0..24, &stems, SAMPLE_RATE, 4)?;
    let unheard = songs::write(&valid, 100..103, &stems, SAMPLE_RATE, 4)?;

    let config = workspace().join("xtask/demo.toml");
    let mut all: Vec<OsString> =
        vec![config.into(), "--data".into(), train.into(), "--valid".into(), valid.into()];
    all.extend(given_out.is_none().then(|| format!("--out={DEFAULT_OUT}").into()));
    all.extend_from_slice(arguments);
    let status = binary.run("train", &all)?;
    if status != ExitCode::SUCCESS {
        return Ok(status);
    }

    let mixture = unheard[0].join("mixture.wav");
    let written =
        output_of(binary.command("separate").arg(&out).arg(&mixture).arg("--out").arg(&separated))?;
    eprintln!("\nListen to a song that the model has not trained on:\n  {}", mixture.display());
    eprintln!("and to the stems that it made of it:");
    written.lines().for_each(|file| eprintln!("  {file}"));
    let here = std::env::current_dir()?;
    eprintln!(
        "\nTo train on your own songs, lay them out as SONG/STEM.wav (or .flac, .ogg, .mp3) and run:\n  \
         cargo xtask train --preset small --data songs/train --valid songs/valid --out runs/mine\n\
         An MSST config file can take the place of the preset. The command itself is {}.",
        binary.path().strip_prefix(&here).unwrap_or(binary.path()).display()
    );
    Ok(status)
}

fn out_of(arguments: &[OsString]) -> Option<PathBuf> {
    let apart =
        arguments.windows(2).find(|pair| pair[0] == "--out").map(|pair| Path::new(&pair[1]));
    let joined = || arguments.iter().find_map(|argument| argument.to_str()?.strip_prefix("--out="));
    apart.or_else(|| joined().map(Path::new)).map(Path::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split_whitespace().map(OsString::from).collect()
    }

    #[test]
    fn the_demo_runs_unless_a_config_or_data_is_named() {
        for line in ["", "--out a --set train.steps=5", "--out=a --set=train.seed=1 --json"] {
            assert!(is_wanted(&words(line)), "{line}");
            assert_eq!(out_of(&words(line)), (!line.is_empty()).then(|| "a".into()));
        }
        for line in [
            "a.yaml",
            "--out a b.toml",
            "--data=d",
            "--preset small",
            "--help",
            "--out",
            "--set data.train=d",
        ] {
            assert!(!is_wanted(&words(line)), "{line}");
        }
    }
}
