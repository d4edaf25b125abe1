//! Running a closure as a job of several processes, and seeing how it ended.

use std::{env, fs, path::Path, process::Command, thread, time::Duration};

use consort_dist::{Collective, Failure, Settings, launch};

const FOLDER_VARIABLE: &str = "JOB_FOLDER";

pub(crate) struct Ending {
    /// The supervisor's error; `None` if the job succeeded or the supervisor was killed.
    pub(crate) error: Option<String>,
    pub(crate) has_succeeded: bool,
    pub(crate) stderr: String,
}

pub(crate) fn on_ranks(devices: usize) -> Settings {
    let mut settings = Settings::default();
    settings.devices = devices;
    settings
}

/// Runs `job` and checks that no rank is left. A test can call this once.
#[allow(clippy::exit)]
pub(crate) fn run(
    settings: Settings,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Ending {
    if let Some(folder) = env::var_os(FOLDER_VARIABLE) {
        let folder = Path::new(&folder);
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
        let outcome = launch(&settings, |world| {
            fs::write(
                folder.join(format!("pid-{}", world.rank())),
                std::process::id().to_string(),
            )?;
            world.barrier()?;
            job(world)
        });
        outcome
            .as_ref()
            .inspect_err(|error| fs::write(folder.join("error"), error.to_string()).unwrap())
            .ok();
        std::process::exit(outcome.is_err().into());
    }

    let (folder, test) = (tempfile::tempdir().unwrap(), thread::current());
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args([test.name().unwrap(), "--exact", "--nocapture"])
        .env(FOLDER_VARIABLE, folder.path());
    let output = command.output().unwrap();
    for rank in 0..settings.devices {
        let pid = fs::read_to_string(folder.path().join(format!("pid-{rank}"))).unwrap();
        // An orphan is a zombie until the system's first process collects it.
        let is_alive = || {
            fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
        };
        let mut polls = (0..3000).inspect(|_| thread::sleep(Duration::from_millis(10)));
        assert!(polls.any(|_| !is_alive()), "rank {rank} was left behind");
    }
    Ending {
        error: fs::read_to_string(folder.path().join("error")).ok(),
        has_succeeded: output.status.success(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}

impl Ending {
    #[track_caller]
    pub(crate) fn is_error(&self, expected: &[&str]) {
        let error = self.error.as_deref().unwrap_or_default();
        assert!(expected.iter().all(|text| error.contains(text)), "{error}\n{}", self.stderr);
    }
}
