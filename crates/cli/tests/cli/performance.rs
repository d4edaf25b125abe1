//! The profiler, and the settings that trade memory for time.

use std::fs;

use serde_json::Value;

use crate::project::{Project, TRAIN};

fn train(project: &Project, out: &str, flags: &str) -> String {
    project
        .succeed(&format!("{} {flags}", TRAIN.replace("--out run", &format!("--out {out}"))))
        .stderr
}

fn losses(project: &Project, run: &str) -> Vec<f64> {
    project.log(run).iter().filter_map(|line| line["loss"].as_f64()).collect()
}

fn spans(project: &Project, trace: &str) -> Vec<Value> {
    let trace: Value = serde_json::from_slice(&fs::read(project.path(trace)).unwrap()).unwrap();
    trace["traceEvents"].as_array().unwrap().iter().filter(|it| it["ph"] == "X").cloned().collect()
}

fn traced_steps(spans: &[Value]) -> Vec<u64> {
    spans.iter().filter_map(|span| span["args"]["step"].as_u64()).collect()
}

#[test]
fn a_profile_accounts_for_the_steps_after_the_warm_up_and_changes_no_result() {
    let project = Project::new();
    train(&project, "plain", "--set train.steps=9");
    let stderr =
        train(&project, "run", "--set train.steps=9 --profile --set runtime.split_cores=64");
    assert_eq!(losses(&project, "run"), losses(&project, "plain"));
    assert!(!project.path("plain/profile").exists());

    let table = stderr.split_once("profile: steps 3 to 9").expect(&stderr).1;
    let share = |line: &str| line.split_once('%')?.0.rsplit(' ').next()?.parse::<f64>().ok();
    let rows = Vec::from_iter(table.lines().take_while(|line| !line.starts_with("step ")));
    assert!((rows.iter().filter_map(|row| share(row)).sum::<f64>() - 100.0).abs() < 1.0, "{table}");
    for name in ["conv2d", "optimizer", "waiting for data", "of the measured peak"] {
        assert!(table.contains(name), "{table}");
    }

    let speed_ups = table.split_once("predicted speed-up").expect(table).1.split_whitespace();
    let speed_ups =
        Vec::from_iter(speed_ups.skip(1).take(3).map(|cell| cell.parse::<f64>().unwrap()));
    assert!(
        table.contains("split for 64")
            && speed_ups
                .iter()
                .zip([2.0, 16.0, 64.0])
                .all(|(&found, most)| found > 0.0 && found <= most),
        "{table}"
    );

    let spans = spans(&project, "run/profile/rank-0.json");
    assert_eq!(traced_steps(&spans), [3, 4, 5, 6, 7]);
    let nanoseconds = |span: &Value, key| (1e3 * span[key].as_f64().unwrap()).round() as u64;
    let ends = |span: &Value| {
        (nanoseconds(span, "ts"), nanoseconds(span, "ts") + nanoseconds(span, "dur"))
    };
    let convolutions = Vec::from_iter(spans.iter().filter(|span| span["name"] == "conv2d"));
    assert!(convolutions.iter().any(|op| op["cat"] == "backward"));
    for op in convolutions {
        let is_around = |span: &&Value| ends(span).0 <= ends(op).0 && ends(op).1 <= ends(span).1;
        let phase = spans.iter().filter(|span| span["cat"] == "phase").find(is_around).unwrap();
        assert_eq!((&phase["name"], &op["args"]["dims"][0]), (&op["cat"], &2.into()));
    }
}

#[test]
fn each_rank_has_a_trace_however_short_the_run() {
    let project = Project::new();
    let stderr = train(&project, "run", "--devices 2 --set train.steps=2 --profile");
    assert_eq!(
        stderr.matches("profile: step 2, which is one of the warm-up").count(),
        1,
        "{stderr}"
    );
    for rank in 0..2 {
        assert_eq!(traced_steps(&spans(&project, &format!("run/profile/rank-{rank}.json"))), [2]);
    }
}

fn recorded(project: &Project, run: &str, setting: &str) -> String {
    let config = fs::read_to_string(project.path(run).join("config.toml")).unwrap();
    config.lines().find_map(|line| line.strip_prefix(setting)?.strip_prefix(" = ")).unwrap().into()
}

#[cfg(target_os = "linux")]
#[test]
fn auto_takes_the_largest_share_once() {
    let project = Project::new();
    let auto = "--set batch.micro=auto --set batch.global=5 --set model.norm=BatchNorm";
    train(&project, "run", &format!("{auto} --devices 2 --set train.steps=2"));
    assert_eq!(recorded(&project, "run", "micro"), "3");
    train(&project, "run", &format!("{auto} --set train.steps=4"));
    assert_eq!(recorded(&project, "run", "micro"), "3");

    train(&project, "four", &format!("{auto} --devices 4 --set train.steps=1"));
    assert_eq!(recorded(&project, "four", "micro"), "1");
    project.is_refused(&format!("{TRAIN} --set batch.micro=most"), &["a whole number, or auto"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_run_that_cannot_fit_is_refused_with_a_setting_that_does() {
    let project = Project::new();
    let job = "train tiny.yaml --data train --set audio.chunk_size=65504 --set batch.global=16 \
               --set train.steps=1 --set runtime.memory_gb=0.5";
    let outcome = project.run(&format!("{job} --set batch.micro=16 --out run"));
    assert!(outcome.status == Some(2) && !project.path("run").exists(), "{}", outcome.stderr);
    assert!(outcome.stderr.contains("batch.recompute=true"), "{}", outcome.stderr);
    let advised = outcome.stderr.split_whitespace().find(|word| word.starts_with("batch.micro="));
    let stderr = project
        .succeed(&format!("{job} --set {} --out run", advised.expect(&outcome.stderr)))
        .stderr;
    assert!(!stderr.contains("may not fit"), "{stderr}");

    project.succeed(&format!("{job} --set batch.micro=auto --out auto"));
    assert!((2..16).contains(&recorded(&project, "auto", "micro").parse().unwrap()));
}

#[test]
fn recomputing_runs_the_blocks_again_for_the_same_steps() {
    let project = Project::new();
    let count = |run, flags| {
        train(&project, run, &format!("--profile {flags}"));
        let spans = spans(&project, &format!("{run}/profile/rank-0.json"));
        spans.iter().filter(|span| span["name"] == "conv2d" && span["cat"] == "forward").count()
    };
    assert!(count("again", "--set model.use_torch_checkpoint=true") > count("kept", ""));
    let (again, kept) = (losses(&project, "again"), losses(&project, "kept"));
    assert!(again.iter().zip(&kept).all(|(a, b)| (a - b).abs() <= 1e-5 * b), "{again:?} {kept:?}");
}

#[test]
fn validate_compares_the_inference_precisions_and_training_refuses_int8() {
    let project = Project::new();
    project.is_refused(&format!("{TRAIN} --set train.precision=int8"), &["for inference only"]);
    train(&project, "run", "");
    let json = |flags: &str| -> Value {
        serde_json::from_str(
            &project.succeed(&format!("validate run --valid valid --json {flags}")).stdout,
        )
        .unwrap()
    };
    let trials = json("--precisions");
    assert_eq!(trials[0]["metrics"], json("")["metrics"]);
    assert_eq!(trials[2]["metrics"], json("--set inference.precision=int8")["metrics"]);
    assert_ne!(trials[0]["metrics"], trials[2]["metrics"]);
}

#[test]
fn bf16_rounds_a_little_and_a_run_says_which_precision_it_took() {
    let project = Project::new();
    let portable = "--set runtime.kernels=portable";
    let stderr = train(&project, "amp", &format!("{portable} --set training.use_amp=true"));
    assert!(stderr.contains("precision: f32, since bf16 is no faster"), "{stderr}");
    assert_eq!(recorded(&project, "amp", "precision"), "\"f32\"");

    train(&project, "run", &format!("{portable} --set train.precision=bf16"));
    let (exact, rounded) = (losses(&project, "amp")[0], losses(&project, "run")[0]);
    assert!(rounded != exact && (rounded / exact - 1.0).abs() < 0.02, "{rounded} {exact}");
    let resumed = train(
        &project,
        "run",
        &format!("{portable} --set train.precision=auto --set train.steps=7"),
    );
    assert!(resumed.contains("train.precision was \"bf16\" and is now \"f32\""), "{resumed}");
}
