//! `consort train --devices N`, on real processes.

use std::fs;

use serde_json::{Value, json};

use crate::project::{Project, TRAIN};

/// Settings under which a run has every kind of state and of random draw.
const STATEFUL: &str = "--set batch.micro=2 --set model.norm=BatchNorm --set ema.decay=0.9 \
    --set validation.every=4 --set augmentations.all.channel_shuffle=0.5 --set optimizer.grad_clip=0.1";

fn train(project: &Project, run: &str, flags: &str) -> String {
    project
        .succeed(&format!("{} {flags}", TRAIN.replace("--out run", &format!("--out {run}"))))
        .stderr
}

fn column(project: &Project, run: &str, event: &str, pointer: &str) -> Vec<Value> {
    let log = project.log(run).into_iter().filter(|line| line["event"] == event);
    log.map(|line| line.pointer(pointer).unwrap().clone()).collect()
}

#[test]
fn any_number_of_devices_gives_the_same_bytes_also_across_a_resume() {
    let project = Project::new();
    let line = |global| {
        format!("{} {STATEFUL} --set batch.global={global}", TRAIN.replace("--out run", ""))
    };
    for (global, all_devices) in [(14, [2, 7]), (23, [3, 5])] {
        let trained = |run: &str, starts| {
            project.trained((&line(global), &format!("{global}-{run}")), starts)
        };
        let expected = trained("1", &[(1, 12)]);
        assert_eq!(trained("moved", &[(3, 4), (1, 8), (4, 12)]), expected);
        for devices in all_devices {
            let run = format!("{global}-{devices}");
            let stderr = project
                .succeed(&format!(
                    "{} --out {run} --devices {devices} --set train.steps=12",
                    line(global)
                ))
                .stderr;
            assert_eq!(project.result_of(&run), expected);
            for text in [
                "MSST ignores",
                "batch: global",
                "validation at step 12",
                "rank 1, per step: compute",
            ] {
                assert_eq!(stderr.matches(text).count(), 1, "{stderr}");
            }
        }
    }
    let through_hub = format!("{} --set dist.backend=tcp", line(14));
    assert_eq!(project.trained((&through_hub, "tcp"), &[(3, 12)]), project.result_of("14-1"));
}

#[test]
fn the_doctor_predicts_the_speed_up_and_names_its_limit() {
    let project = Project::new();
    let line =
        "doctor tiny.yaml --data train --json --devices 2 --set batch.global=3 --set batch.micro=1";
    let report: Value = serde_json::from_str(&project.succeed(line).stdout).unwrap();
    let scaling = &report["scaling"];
    assert!(scaling["devices"] == 2 && scaling["limit"].is_string(), "{report}");
    // Three micro-batches on two devices take as long as two on one.
    assert!(scaling["speed_up"].as_f64().is_some_and(|gain| gain > 0.0 && gain < 2.0), "{report}");
}

#[test]
fn fifty_nine_validation_songs_are_not_counted_as_sixty() {
    let project = Project::new();
    for song in 1..59 {
        project.write_tone(&format!("valid/{song}/low.wav"), 0.1 + 0.01 * song as f32, 8000, 2);
        project.write_tone(&format!("valid/{song}/high.wav"), 2.0, 8000, 2);
    }
    for devices in [1, 6] {
        let flags = format!("--set batch.global=12 --set train.steps=1 --devices {devices}");
        train(&project, &devices.to_string(), &flags);
    }
    assert_eq!(project.result_of("6"), project.result_of("1"));
    assert_eq!(column(&project, "6", "validation", "/items"), [59]);
}

#[test]
fn a_plateau_schedule_is_not_stepped_once_per_device() {
    let project = Project::new();
    // This learning rate is too small to change the score. With one validation song, five ranks score nothing.
    let flags = "--set batch.global=12 --set optimizer.lr=1e-12 --set train.steps=10 --devices 6 \
                 --set validation.every=1 --set schedule.patience=3 --set schedule.factor=0.5";
    train(&project, "run", flags);
    let expected = [[1e-12; 5].as_slice(), &[5e-13; 4], &[2.5e-13]].concat();
    assert_eq!(column(&project, "run", "step", "/lr"), expected);
}

#[test]
fn adding_devices_does_not_silently_grow_the_batch() {
    let project = Project::new();
    let started = train(&project, "run", "--devices 2 --set train.steps=1");
    assert!(started.contains("batch: global 4, micro 2"), "{started}");
    let resumed = train(&project, "run", "--set train.steps=2");
    assert!(resumed.contains("the run keeps batch.global = 4"), "{resumed}");
    assert_eq!(column(&project, "run", "step", "/examples"), [json!(4), json!(4)]);
    project
        .is_refused(&format!("{TRAIN} --devices 3"), &["each of 3 devices", "--set batch.micro=1"]);
}

#[test]
fn bad_input_on_every_rank_is_reported_once() {
    let project = Project::new();
    fs::remove_file(project.path("train/two/high.wav")).unwrap();
    let outcome = project.run(&format!("{TRAIN} --devices 3"));
    assert_eq!(
        (outcome.status, outcome.stderr.matches("error: ").count()),
        (Some(2), 1),
        "{}",
        outcome.stderr
    );
}

#[test]
fn a_loader_that_fails_on_one_rank_names_the_rank_and_the_file() {
    let project = Project::new();
    project.write_nan("train/two/low.wav");
    let outcome = project
        .run(&format!("{TRAIN} --devices 2 --set train.steps=500 --set training.batch_size=1 --set data.max_bad_files=0"));
    let error = outcome.stderr.split_once("error: ").map_or("", |(_, error)| error);
    assert!(error.starts_with("rank ") && error.contains("two/low.wav"), "{}", outcome.stderr);
    assert_eq!(outcome.status, Some(2));
}

#[test]
fn a_loss_that_is_not_finite_on_one_rank_is_skipped_by_all_and_names_its_example() {
    let project = Project::new();
    // 1e25 is a finite f32, so the file loads, but its square overflows in the loss.
    project.write_floats("train/two/low.wav", |_| 1e25);
    let flags =
        "--set batch.global=2 --set batch.micro=1 --set train.steps=12 --set train.max_skipped=99";
    for devices in [1, 2] {
        let line = TRAIN.replace("--out run", &format!("--out {devices}"));
        project.run(&format!("{line} {flags} --devices {devices}"));
    }
    let steps = Vec::from_iter(project.log("2").into_iter().filter(|line| line["event"] == "step"));
    let has_one_fault = |line: &&Value| line["faults"].as_array().is_some_and(|all| all.len() == 1);
    let line =
        steps.iter().filter(has_one_fault).find(|line| line["faults"][0]["rank"] == 1).unwrap();
    assert!(line["faults"][0]["examples"][0].as_str().unwrap().contains("two/low.wav"), "{line}");

    let alone = project.log("1").into_iter().filter(|line| line["event"] == "step");
    let skips = Vec::from_iter(steps.iter().map(|line| line["skipped"] == true));
    assert_eq!(skips, Vec::from_iter(alone.map(|line| line["skipped"] == true)));
    assert!(skips.len() == 12 && skips.contains(&false));
}
