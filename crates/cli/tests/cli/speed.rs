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
    let stderr = train(&project, "run", "--set train.steps=9 --profile");
    assert_eq!(losses(&project, "run"), losses(&project, "plain"));
    assert!(!project.path("plain/profile").exists());

    let table = stderr.split_once("profile: steps 3 to 9").expect(&stderr).1;
    let share = |line: &str| line.split_once('%')?.0.rsplit(' ').next()?.parse::<f64>().ok();
    let rows = Vec::from_iter(table.lines().take_while(|line| !line.starts_with("step ")));
    assert!((rows.iter().filter_map(|row| share(row)).sum::<f64>() - 100.0).abs() < 1.0, "{table}");
    for name in ["conv2d", "optimizer", "waiting for data", "of the measured peak"] {
        assert!(table.contains(name), "{table}");
    }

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
