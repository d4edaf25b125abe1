//! The video trainer's tests. They need FFmpeg.

mod decoding;
mod references;
mod training;

use std::{path::Path, process::Command};

/// Writes a clip whose frame `n` has the red `4 n` and, from left to right, a rising green.
fn write_clip(path: &Path, frames: usize, options: &str) {
    let source = "color=s=48x16:r=25,format=rgb24,geq=r=4*N:g=5*X:b=0";
    let mut ffmpeg = Command::new("ffmpeg");
    ffmpeg.args(["-v", "error", "-f", "lavfi", "-i", source, "-frames:v", &frames.to_string()]);
    assert!(ffmpeg.args(options.split_whitespace()).arg(path).status().unwrap().success());
}
