//! Running a closure as a job of several processes, and seeing how it ended.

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

const FOLDER_VARIABLE: &str = "JOB_FOLDER";

pub(crate) struct Ending {
    /// The errors that `launch` returned, where they were that process's to print.
    pub(crate) error: Option<String>,
    pub(crate) has_succeeded: bool,
    pub(crate) stderr: String,
}

pub(crate) fn on_ranks(devices: usize) -> Settings {
    let mut settings = Settings::default();
    settings.devices = devices;
    settings
}

/// Runs `job` on ranks of its own, and checks that none is left. A test can call this once.
pub(crate) fn run(
    settings: Settings,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Ending {
    let test = Test::begin(&settings, job);
    let supervisor = test.command(&[]).spawn().unwrap();
    test.end(vec![supervisor], settings.devices)
}

/// A test whose processes each run that same test again.
pub(crate) struct Test(TempDir);

impl Test {
    /// In those processes, this runs the job and exits.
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
        let outcome = launch(settings, |world| {
            let pid = std::process::id().to_string();
            fs::write(folder.join(format!("pid-{}", world.rank())), pid)?;
            world.barrier()?;
            job(world)
        });
        let Err(error) = outcome else { std::process::exit(0) };
        if !relay_message(Level::ERROR, "") {
            append_to(&folder.join("error")).write_all(error.to_string().as_bytes()).unwrap();
        }
        std::process::exit(error.exit_status().into())
    }

    /// One of the processes, started through `launcher` if that is not empty.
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

    /// Waits for the processes, and checks that the first `ranks` ranks began and are gone.
    pub(crate) fn end(&self, processes: Vec<Child>, ranks: usize) -> Ending {
        let statuses = Vec::from_iter(processes.into_iter().map(|mut each| each.wait().unwrap()));
        let read = |name: &str| fs::read_to_string(self.0.path().join(name)).ok();
        let stderr = read("stderr").unwrap();
        for rank in 0..ranks {
            let pid = read(&format!("pid-{rank}"))
                .unwrap_or_else(|| panic!("{:?} {stderr}", read("error")));
            // An orphan is a zombie until the system's first process collects it.
            let is_alive = || {
                fs::read_to_string(format!("/proc/{pid}/stat"))
                    .is_ok_and(|stat| !stat.contains(") Z "))
            };
            let mut polls = (0..3000).inspect(|_| thread::sleep(Duration::from_millis(10)));
            assert!(polls.any(|_| !is_alive()), "rank {rank} was left behind");
        }
        let has_succeeded = statuses.iter().all(|status| status.success());
        Ending { error: read("error"), has_succeeded, stderr }
    }
}

fn append_to(path: &Path) -> fs::File {
    fs::File::options().create(true).append(true).open(path).unwrap()
}

impl Ending {
    #[track_caller]
    pub(crate) fn is_success(&self) {
        assert!(self.has_succeeded, "{:?}\n{}", self.error, self.stderr);
    }

    /// A process that had to end itself has logged its error instead.
    #[track_caller]
    pub(crate) fn is_error(&self, expected: &[&str]) {
        let logged = self.stderr.split_once("ERROR").map_or("", |(_, error)| error);
        let error = self.error.as_deref().unwrap_or(logged);
        let is_told = expected.iter().all(|text| error.contains(text));
        assert!(is_told && !self.has_succeeded, "{error}\n{}", self.stderr);
    }
}
