//! Test helpers that run a closure as a multi-process job and capture its outcome.

use std::{
    env, fs,
    io::Write,
    path::Path,
    process::{Child, Command},
    thread,
    time::Duration,
};

use consort_dist::{Collective, Failure, Settings, launch, relay_message};
use tempfile::TempDir;
use tracing::Level;

pub(crate) const FOLDER_VARIABLE: &str = "JOB_FOLDER";

pub(crate) struct Outcome {
    /// The errors that `launch` returned, from the processes responsible for printing them.
    pub(crate) error: Option<String>,
    pub(crate) has_succeeded: bool,
    pub(crate) stderr: String,
}

pub(crate) fn on_ranks(devices: usize) -> Settings {
    let mut settings = Settings::default();
    settings.devices = devices;
    settings
}

/// Runs `job` on ranks that a supervisor process starts, and checks that they all exit. Call at most once per test.
pub(crate) fn run(
    settings: Settings,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Outcome {
    let test = Test::begin(&settings, job);
    let supervisor = test.command(&[]).spawn().unwrap();
    test.end(vec![supervisor], settings.devices)
}

/// A test that re-executes itself to create its ranks.
pub(crate) struct Test(TempDir);

impl Test {
    /// Creates the test's folder in the parent process. In a child process, runs the job and exits.
    #[allow(clippy::exit)]
    pub(crate) fn begin(
        settings: &Settings,
        job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
    ) -> Self {
        let Some(folder) = env::var_os(FOLDER_VARIABLE) else {
            return Self(tempfile::tempdir().unwrap());
        };
        let folder = Path::new(&folder);
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
        let result = launch(settings, |world| {
            let pid = std::process::id().to_string();
            fs::write(folder.join(format!("pid-{}", world.rank())), pid)?;
            world.barrier()?;
            job(world)
        });
        let Err(error) = result else { std::process::exit(0) };
        if !relay_message(Level::ERROR, "") {
            append_to(&folder.join("error")).write_all(error.to_string().as_bytes()).unwrap();
        }
        std::process::exit(error.exit_status().into())
    }

    /// The command for one child process, run through `launcher` unless that is empty.
    pub(crate) fn command(&self, launcher: &[&str]) -> Command {
        let program = env::current_exe().unwrap();
        let mut words = launcher.iter().map(Path::new).chain([program.as_path()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args([thread::current().name().unwrap(), "--exact"]);
        command.args(["--include-ignored", "--nocapture"]);
        command.env(FOLDER_VARIABLE, self.0.path()).env_remove("RAYON_NUM_THREADS");
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|name| append_to(&self.0.path().join(name)));
        command.stdout(stdout).stderr(stderr);
        command
    }

    /// Waits for the processes, and checks that the first `ranks` ranks started and have exited.
    pub(crate) fn end(&self, processes: Vec<Child>, ranks: usize) -> Outcome {
        let statuses = Vec::from_iter(processes.into_iter().map(|mut child| child.wait().unwrap()));
        let read = |name: &str| fs::read_to_string(self.0.path().join(name)).ok();
        let stderr = read("stderr").unwrap();
        for rank in 0..ranks {
            let pid = read(&format!("pid-{rank}"))
                .unwrap_or_else(|| panic!("{:?} {stderr}", read("error")));
            // A zombie counts as exited, since an orphaned rank stays one until init reaps it.
            let is_alive = || {
                fs::read_to_string(format!("/proc/{pid}/stat"))
                    .is_ok_and(|stat| !stat.contains(") Z "))
            };
            let mut polls = (0..3000).inspect(|_| thread::sleep(Duration::from_millis(10)));
            assert!(polls.any(|_| !is_alive()), "rank {rank} was left behind");
        }
        let has_succeeded = statuses.iter().all(|status| status.success());
        Outcome { error: read("error"), has_succeeded, stderr }
    }
}

fn append_to(path: &Path) -> fs::File {
    fs::File::options().create(true).append(true).open(path).unwrap()
}

impl Outcome {
    #[track_caller]
    pub(crate) fn expect_ok(&self) {
        assert!(self.has_succeeded, "{:?}\n{}", self.error, self.stderr);
    }

    /// Asserts that the job failed with all `expected` texts. If `launch` never returned, looks in the logged error.
    #[track_caller]
    pub(crate) fn expect_err(&self, expected: &[&str]) {
        let logged = self.stderr.split_once("ERROR").map_or("", |(_, error)| error);
        let error = self.error.as_deref().unwrap_or(logged);
        let matches = expected.iter().all(|text| error.contains(text));
        assert!(matches && !self.has_succeeded, "{error}\n{}", self.stderr);
    }
}
