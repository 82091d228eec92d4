//! Describing a pipeline in code, or loading its file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::config::{Config, VERSION};
use super::controller::Controller;
use super::registry::{Host, Registry};
use super::{Queue, Report, Routine, Spec, built_in};
use crate::error::{BoxError, Error, ReadError, Result, with_causes};
use crate::process::Call;
use crate::run::settings::read_text;

/// A pipeline that has not started.
#[must_use]
pub struct Pipeline<'a> {
    config: Config,
    registry: Registry<'a>,
    /// The path and the text of the file that the pipeline came from.
    file: Option<(PathBuf, String)>,
    out: Option<PathBuf>,
}

impl Default for Pipeline<'_> {
    fn default() -> Self {
        Self { config: Config::default(), registry: built_in::registry(), file: None, out: None }
    }
}

impl<'a> Pipeline<'a> {
    /// An empty pipeline, which knows the built-in types.
    pub fn new() -> Self {
        Self::default()
    }

    /// The pipeline that a TOML file describes. Its types are looked up when it is run.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let (path, text) = (path.as_ref(), read_text(path.as_ref())?);
        let version = text.parse::<toml::Table>().ok().and_then(|table| table.get("version")?.as_integer());
        if let Some(version) = version.filter(|&version| version > VERSION) {
            return Err(Error::in_file(path, format_args!("format {version} needs a newer ringfeed")));
        }
        let mut config: Config =
            toml::from_str(&text).map_err(|cause| Error::in_file(path, cause.to_string().trim_end()))?;
        config.folder = path.parent().unwrap_or(Path::new("")).join(&config.folder);
        Ok(Self { config, file: Some((path.to_owned(), text)), ..Self::default() })
    }

    /// Adds a type of routine. `make` gets a routine's parameters, and should only check them: it also runs
    /// in the owner, before anything starts.
    pub fn register<P: DeserializeOwned + 'a, R: Routine + 'a>(
        mut self,
        kind: &str,
        make: impl Fn(P) -> Result<R, BoxError> + 'a,
    ) -> Self {
        self.registry.add(kind, make);
        self
    }

    /// Adds a queue.
    pub fn queue(mut self, name: &str, queue: Queue) -> Self {
        self.config.queues.insert(name.to_owned(), queue);
        self
    }

    /// Adds a routine called `COMPONENT.ROUTINE`. With a plain name, it has a component to itself.
    pub fn routine(mut self, name: &str, spec: Spec) -> Self {
        let (component, routine) = name.split_once('.').unwrap_or((name, name));
        self.config.components.entry(component.to_owned()).or_default().insert(routine.to_owned(), spec);
        self
    }

    /// Kills a component that spends longer on one step, which counts as a crash. Default: no deadline.
    pub fn deadline(mut self, limit: Duration) -> Self {
        self.config.deadline = Some(limit.as_secs_f64());
        self
    }

    /// Keeps the pipeline running for `ringfeed ctl` after its streams have ended or a component has failed.
    pub fn stay(mut self, stay: bool) -> Self {
        self.config.stay = stay;
        self
    }

    /// Writes the metrics into `folder` once a second, as `metrics.jsonl` and for TensorBoard.
    pub fn log_to(self, folder: impl Into<PathBuf>) -> Self {
        Self { out: Some(folder.into()), ..self }
    }

    pub(crate) fn hosted(mut self, host: Option<&'a dyn Host>) -> Self {
        self.registry.host = host;
        self
    }

    pub(crate) fn check(&mut self) -> Result<()> {
        let folder = Path::new(".").join(&self.config.folder);
        self.config.folder =
            folder.canonicalize().map_err(|cause| Error::in_file(&self.config.folder, cause))?;
        self.config.version = Some(VERSION);
        let checked = self.config.check(&self.registry);
        let checked = checked.and_then(|()| if self.config.stay { Ok(()) } else { self.config.check_ends() });
        checked.map_err(|config_error| match &self.file {
            Some((path, text)) => {
                let line = config_error.line(text).map(|line| format!("line {line}: ")).unwrap_or_default();
                Error::in_file(path, format_args!("{line}{}", config_error.problem))
            }
            None => Error::invalid(config_error.problem),
        })
    }

    /// Runs until every stream has ended, a component has failed or a signal comes. In each case the items
    /// under way are finished first.
    ///
    /// This method forks, so the program must have one thread. [`run_with`](Pipeline::run_with) has no such limit.
    pub fn run(self) -> Result<Report> {
        self.start_and_run(None)
    }

    fn start_and_run(mut self, remake: Option<Call<Result<Registry<'static>>>>) -> Result<Report> {
        self.check()?;
        self.config.match_readers();
        Controller::start(self.config, &self.registry, self.out.as_deref(), remake)?.run()
    }
}

impl Pipeline<'static> {
    /// Runs a pipeline in a program with threads: rayon, tokio or the test harness.
    ///
    /// `make(argument)` is called here, and its pipeline is run. The supervisor is a fresh start of this
    /// executable that never reaches `main`. It calls `make(argument)` too, only to get the
    /// [registered](Self::register) types, and forks the components. A process runs one pipeline at a time.
    ///
    /// ```no_run
    /// # use ringfeed::pipeline::Pipeline;
    /// let report = Pipeline::run_with(|path| Ok(Pipeline::load(path)?), "score.toml".to_owned())?;
    /// # Ok::<(), ringfeed::Error>(())
    /// ```
    pub fn run_with<A: Serialize + DeserializeOwned>(
        make: fn(A) -> Result<Self, BoxError>,
        argument: A,
    ) -> Result<Report> {
        let remake = Call::new(make, &argument)?.then(|(), pipeline| Ok(made(pipeline)?.registry), &())?;
        made(make(argument))?.start_and_run(Some(remake))
    }
}

fn made(pipeline: Result<Pipeline<'static>, BoxError>) -> Result<Pipeline<'static>> {
    pipeline.map_err(|cause| {
        ReadError::caused_by(&*cause, with_causes(&*cause)).about("cannot make the pipeline")
    })
}
