//! Planning a separation job: listing the input files, and choosing each stem's output path.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use consort_data::{Output, Outputs, Provenance};
use consort_job::{Error, Result, progress::Watch};

use super::{
    SeparateOptions,
    selection::Stem,
    template::{Field, Template},
};
use crate::{
    bulk::{Source, is_inside, list},
    separation::Config,
};

/// One input, and the file of each of its stems.
pub(super) struct Job {
    pub(super) input: PathBuf,
    pub(super) outputs: Vec<Output>,
}

impl Job {
    pub(super) fn is_finished(&self) -> bool {
        self.outputs.iter().all(Output::is_up_to_date)
    }
}

/// Turns inputs into the paths of their stems.
pub(super) struct Planner<'a> {
    pub(super) config: &'a Config,
    pub(super) options: &'a SeparateOptions,
    pub(super) out: &'a Path,
    pub(super) stems: &'a [Stem],
    /// The job's start, in seconds since 1970.
    pub(super) start_time: u64,
    /// The model and the settings, by which a finished stem is recognised.
    pub(super) settings: String,
}

impl Planner<'_> {
    /// Returns one job per file, sorted by path. No two jobs share an output.
    pub(super) fn plan(&self, inputs: &[PathBuf], watch: &mut Watch) -> Result<Vec<Job>> {
        let template = Template::parse(&self.options.template)?;
        if self.stems.len() > 1 && !template.has(Field::Stem) {
            let problem = format!("the name template `{}`", self.options.template);
            return Err(Error::Input(format!("{problem} names all stems alike; add {{stem}}")));
        }
        // Group the inputs that would get the same output path, counting each file once.
        let mut groups = BTreeMap::<_, BTreeMap<PathBuf, Source>>::new();
        let listed =
            inputs.iter().map(|input| list(input, self.out)).collect::<Result<Vec<_>>>()?;
        for input in listed.into_iter().flatten() {
            let place = identity(&self.outputs(&template, &input, None)[0]);
            let file = input.path.canonicalize().unwrap_or_else(|_| input.path.clone());
            groups.entry(place).or_default().entry(file).or_insert(input);
        }
        let mut groups = Vec::from_iter(groups.into_values());
        // Inputs without a collision go first, so that they keep their names.
        groups.sort_by_key(|group| group.len() > 1);

        let (mut jobs, mut taken) = (Vec::new(), BTreeSet::new());
        for group in groups {
            let labels = labels(&Vec::from_iter(group.keys().map(PathBuf::as_path)));
            for (input, mut label) in group.into_values().zip(labels) {
                let mut outputs = self.outputs(&template, &input, label.as_deref());
                let mut number = 1;
                while outputs.iter().any(|path| taken.contains(&identity(path))) {
                    number += 1;
                    label = Some(number.to_string().into());
                    outputs = self.outputs(&template, &input, label.as_deref());
                }
                if label.is_some() {
                    let [path, first] = [&input.path, &outputs[0]].map(|path| path.display());
                    tracing::info!("{path} has the name of another input; writing {first}");
                }
                taken.extend(outputs.iter().map(|path| identity(path)));
                jobs.push((input.path, outputs));
            }
        }
        jobs.sort();
        self.claim(jobs, watch)
    }

    /// Each stem's output path. ` (label)` is appended to the input's name, or to the path if the template omits it.
    fn outputs(&self, template: &Template, input: &Source, label: Option<&OsStr>) -> Vec<PathBuf> {
        let label =
            OsString::from_iter(label.iter().flat_map(|it| [" (".as_ref(), *it, ")".as_ref()]));
        let name = OsString::from_iter([input.name.file_stem().unwrap_or_default(), &label]);
        let folder = input.name.parent().unwrap_or(Path::new(""));
        let has_name = template.has(Field::FileName) || template.has(Field::RelativePath);
        let mut ending = if has_name { OsString::new() } else { label };
        ending.push(format!(".{}", self.options.file_type.extension()));
        let value = |field, stem: &Stem| match field {
            Field::Stem => (&stem.name).into(),
            Field::RelativePath => folder.join(&name).into(),
            Field::FileName => name.clone(),
            Field::DirName if folder.as_os_str().is_empty() => ".".into(),
            Field::DirName => folder.into(),
            Field::Extension => input.path.extension().unwrap_or_default().to_ascii_lowercase(),
            Field::Model => self.options.model_name.clone(),
            Field::ModelType => self.model_type().into(),
            Field::StartTime => self.start_time.to_string().into(),
        };
        let path = |stem| self.out.join(template.fill(|field| value(field, stem), &ending));
        self.stems.iter().map(path).collect()
    }

    fn model_type(&self) -> String {
        serde_json::json!(self.config.model)["type"].as_str().unwrap_or_default().to_owned()
    }

    /// Checks that the outputs may be written: they may replace earlier stems of the same input, never dataset files.
    fn claim(&self, jobs: Vec<(PathBuf, Vec<PathBuf>)>, watch: &mut Watch) -> Result<Vec<Job>> {
        let data = &self.config.data;
        let is_in_data =
            |folder: &&Path| data.train.iter().chain(&data.valid).any(|it| is_inside(folder, it));
        let outputs = Outputs::new(self.config.runtime.overwrite, jobs.iter().map(|job| &job.0));
        let count = jobs.len() as u64;
        let claim = |(index, (input, paths)): (u64, (PathBuf, Vec<PathBuf>))| {
            watch.at("checking earlier stems", index, count)?;
            if let Some(folder) = paths.iter().filter_map(|path| path.parent()).find(is_in_data) {
                return Err(Error::Input(format!(
                    "{} is in the model's data, whose reference stems would be overwritten; choose \
                     another --out",
                    folder.display()
                )));
            }
            let provenance = Provenance::new("separate").contents([&input]);
            let claims = paths.iter().zip(self.stems).map(|(path, stem)| {
                outputs
                    .claim(path, &provenance.clone().settings(&format!("{} {stem}", self.settings)))
            });
            Ok(Job { outputs: claims.collect::<Result<_, _>>()?, input })
        };
        (0..).zip(jobs).map(claim).collect()
    }
}

/// Labels that distinguish files with the same name: their extensions, their folders' names, or else numbers.
fn labels(files: &[&Path]) -> Vec<Option<OsString>> {
    if files.len() == 1 {
        return vec![None];
    }
    let features: [fn(&Path) -> Option<&OsStr>; 2] =
        [Path::extension, |file| file.parent()?.file_name()];
    let is_unique = |feature: &fn(&Path) -> Option<&OsStr>| {
        BTreeSet::from_iter(files.iter().filter_map(|file| feature(file))).len() == files.len()
    };
    match features.into_iter().find(is_unique) {
        Some(feature) => files.iter().map(|file| feature(file).map(OsString::from)).collect(),
        None => (1..=files.len()).map(|number| Some(number.to_string().into())).collect(),
    }
}

/// A key that is equal for paths naming one file. The usual file systems of macOS and Windows ignore case.
fn identity(path: &Path) -> OsString {
    match cfg!(any(target_os = "macos", windows)) {
        true => path.to_string_lossy().to_lowercase().into(),
        false => path.into(),
    }
}
