//! Pretraining a PASE encoder, embedding with it, and exporting it.

use std::fs;

use crate::project::Project;

const TRAIN: &str = "train frontend.cfg workers.cfg run.toml --data clips";

const FRONTEND: &str = r#"{"kwidths": [31, 20, 5], "strides": [1, 10, 16], "fmaps": [4, 4, 6], "emb_dim": 5,
    "rnn_pool": true, "rnn_layers": 1, "denseskips": true, "norm_out": true}"#;
const WORKERS: &str = r#"{"regr": [
    {"name": "cchunk", "type": "decoder", "num_outputs": 1, "dropout": 0, "hidden_size": 3, "fmaps": [4, 3],
     "strides": [16, 10], "kwidths": [17, 30], "loss": "L1Loss"},
    {"name": "mfcc_short", "num_outputs": 6, "hidden_size": 4, "r": 3, "context": 3, "skip": false,
     "transform": {"order": 2, "win": 160}}],
    "cls": [{"name": "spc", "type": "spc", "hidden_size": 4}, {"name": "mi", "hidden_size": 4},
            {"name": "cmi", "hidden_size": 4, "augment": true, "keys": ["chunk"]}]}"#;
const RUN: &str = r#"
data = { chunk_size = 7040, valid_share = 0.3 }
batch = { global = 4, micro = 2 }
train.steps = 6
schedule.steps = 6
validation.every = 3
distortions = { overlap_p = 0.5, noises_dir = ["train/one"], reverb_data_root = "train/two" }
"#;

pub(crate) fn project() -> Project {
    let project = Project::new();
    fs::create_dir_all(project.path("clips/more")).unwrap();
    for clip in 0..7 {
        let name = format!("clips/{}{clip}.wav", if clip < 6 { "" } else { "more/" });
        project.write_tone_of(&name, 240 + 1500 * clip, 0.13 * clip as f32 + 0.2);
    }
    for (name, text) in [("frontend.cfg", FRONTEND), ("workers.cfg", WORKERS), ("run.toml", RUN)] {
        fs::write(project.path(name), text).unwrap();
    }
    project
}

#[cfg(unix)]
#[test]
fn ranks_and_a_resume_change_no_bit_and_the_run_keeps_its_split_and_statistics() {
    let project = project();
    let line = format!("{TRAIN} --set batch.global=6");
    let expected = project.trained((&line, "one"), &[(1, 6)]);
    assert!(expected.log.len() == 8 && expected.log[0]["terms"]["spc"].is_number());
    assert_eq!(project.trained((&line, "resumed"), &[(2, 3), (3, 6)]), expected);
    assert!(fs::read_to_string(project.path("one/report.html")).unwrap().contains("Loss of cmi"));

    (0..9).for_each(|clip| project.write_tone_of(&format!("clips/new{clip}.wav"), 900, 1.0));
    let stderr = project.succeed(&format!("{TRAIN} --out one --set train.steps=7")).stderr;
    assert!(stderr.contains("data: 13 segments") && stderr.contains(", 3 segments"), "{stderr}");
}

#[test]
fn a_run_and_its_export_embed_alike() {
    let project = project();
    project.succeed(&format!("{TRAIN} --out run"));
    project.succeed("export run --out out/FE_e0.ckpt");
    project.succeed("export run --out out/FE_e0.ckpt");
    // The exported config must have no `name` key, or the original PASE code would build another kind of encoder.
    assert!(!fs::read_to_string(project.path("out/FE_e0.cfg")).unwrap().contains("\"name\""));
    project.succeed("embed run clips --out first");
    project.succeed("embed out/FE_e0.ckpt clips --config out/FE_e0.cfg --out second");
    let files = project.files("first");
    assert!(files.len() == 7 && files == project.files("second"));
    let header = String::from_utf8_lossy(&files["more/6.npy"][..128]);
    assert!(header.contains("(116, 5)"), "{header}");
    assert_eq!(
        project.succeed("embed run clips/0.wav --format safetensors --out third").stdout,
        "third/0.safetensors\n"
    );
    let stderr = project.succeed(&format!("{TRAIN} --out tuned --init out/FE_e0.ckpt")).stderr;
    assert!(stderr.contains("except for the workers cchunk"), "{stderr}");
    let again = project.succeed("embed run clips --out first");
    assert!(again.stderr.contains("7 of 7 recordings are finished already"), "{}", again.stderr);
    assert_eq!(again.stdout.lines().count(), 7);
    project.succeed("embed tuned clips --out first");
    assert!(project.files("first")["more/6.npy"] != files["more/6.npy"]);
    project.is_refused("embed run train/one train/two --out fourth", &["would both become"]);
    project.is_refused("export run --out frontend.ckpt", &["Consort did not write it"]);
}

#[test]
fn upstreams_distortions_and_lists_are_taken_and_a_missing_path_names_its_key() {
    let project = project();
    let distortions = r#"{"overlap_dir": "clips", "overlap_list": "valid.scp", "noises_dir": ["gone"], "reverb_fmt": "npy",
        "bandrop_data_root": "filters", "bandrop_irfiles": [], "reverb_data_root": "rooms", "reverb_irfiles": ["a.imp"]}"#;
    let lists = [
        ("bad.cfg", distortions),
        ("train.scp", "1.wav\n2.wav\n3.wav\n"),
        ("valid.scp", "4.wav\nmore/6.wav\n"),
    ];
    lists.iter().for_each(|(name, text)| fs::write(project.path(name), text).unwrap());
    let line = "train frontend.cfg workers.cfg run.toml bad.cfg --data train.scp --valid valid.scp --set data.root=clips --out run";
    project.is_refused(line, &["rooms", "distortions.reverb_data_root"]);
    fs::create_dir(project.path("rooms")).unwrap();
    fs::write(project.path("rooms/a.imp"), "0.1\n1\n-0.2\n").unwrap();
    project.is_refused(line, &["gone", "distortions.noises_dir"]);
    let stderr = project.succeed(&format!("{line} --set distortions.noises_p=0")).stderr;
    let stages = "distortions: room_response 0.5, overlapping_speech 0.5, band_drop 0.5\n";
    for part in ["Codec2", "computes its own", "2 of the 2 recordings for overlaps", stages] {
        assert!(stderr.contains(part), "no {part} in {stderr}");
    }
    let config = |more: &str| {
        project.succeed(&format!("config frontend.cfg workers.cfg --device cpu {more}")).stdout
    };
    assert_eq!(
        config("--set rnn_layers='1' --set tanh_out='False' --set rnn_dropout='0.0'"),
        config("")
    );
    for (setting, expected) in [
        ("rnn_layers=2", "has only 1"),
        (r#"workers.regr=[{"name":"lpc"}]"#, "has `lpc`"),
        ("workers.regr=[{name:lps}]", "a space after the colon"),
        ("rnn_layers='2'", "has only 1"),
        (
            r#"workers.regr=[{"name":"lps"},{"name":"mfcc","hiden_size":3}]"#,
            "hiden_size in item 2 of workers.regr (from --set); did you mean hidden_size?",
        ),
        (
            r#"regr=[{"name":"lps","transform":{"win":"long"}}]"#,
            "transform.win in item 1 of workers.regr cannot be \"long\"",
        ),
        ("data.chunk_size=3200", "44 frames"),
    ] {
        project
            .is_refused(&format!("config frontend.cfg workers.cfg --set {setting}"), &[expected]);
    }
}
