//! Loaders, trainers and pipelines in a program that has threads, as the standard test harness does.

use std::sync::mpsc;

use ringfeed::{BoxError, Dataset, Emitter, ErrorKind, Layout, Loader, Preprocess, Sample};

/// Each sample holds `factor × index` and the process that read it.
struct Multiples {
    factor: u64,
}

impl Dataset for Multiples {
    fn len(&self) -> usize {
        100
    }

    fn layout(&self) -> Layout {
        Layout::new().field::<u64>("value", &[]).field::<u32>("pid", &[])
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        sample.set("value", &[self.factor * index as u64])?;
        Ok(sample.set("pid", &[std::process::id()])?)
    }
}

impl Preprocess for Multiples {
    type Item = usize;

    fn layout(&self) -> Layout {
        Dataset::layout(self)
    }

    fn process(&self, item: usize, samples: &mut Emitter<'_>) -> Result<(), BoxError> {
        self.read(item, &mut samples.push()?)
    }
}

fn multiples(factor: u64) -> Result<Multiples, BoxError> {
    Ok(Multiples { factor })
}

fn values_from_workers(batches: impl Iterator<Item = ringfeed::Result<ringfeed::Batch>>) -> Vec<u64> {
    let batches: Vec<_> = batches.map(Result::unwrap).collect();
    assert!(batches.iter().all(|batch| !batch.slice("pid").unwrap().contains(&std::process::id())));
    batches.iter().flat_map(|batch| batch.slice("value").unwrap()).copied().collect()
}

#[test]
fn forking_with_threads_is_refused_with_the_remedy() {
    let (_keep, idle) = mpsc::channel::<()>();
    std::thread::spawn(move || idle.recv());
    let error = Loader::builder().workers(1).open(Multiples { factor: 1 }).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Process);
    assert!(error.to_string().contains("open_with"), "{error}");
}

#[test]
fn a_loader_outlives_the_thread_that_opened_it() {
    let open = || Loader::builder().batch_size(7).workers(2).open_with(multiples, 3).unwrap();
    let mut loader = std::thread::spawn(open).join().unwrap();
    for _ in 0..2 {
        assert!(values_from_workers(loader.epoch()).into_iter().eq((0..100).map(|index| 3 * index)));
    }
    assert_eq!(loader.restarts(), 0);
}

#[test]
fn a_stream_opens_with_threads() {
    let stream = Loader::builder().batch_size(4).workers(2).stream_with(5..30, multiples, 2).unwrap();
    assert!(values_from_workers(stream).into_iter().eq((5..30).map(|item| 2 * item)));
}

#[test]
fn a_failure_to_open_in_the_supervisor_reaches_the_program() {
    let only_here =
        |pid| if pid == std::process::id() { multiples(1) } else { Err("the disk is away".into()) };
    let mut loader = Loader::builder().workers(1).open_with(only_here, std::process::id()).unwrap();
    let outcomes: Vec<_> = loader.epoch().map(|batch| batch.unwrap_err().to_string()).collect();
    assert_eq!(outcomes, ["cannot open the data: the disk is away"]);
}

/// Trainers, whose weights must not depend on how their processes were started or on who is killed.
mod trainers {
    use std::fs::File;
    use std::path::{Path, PathBuf};
    use std::process::{Command, Output};

    use nix::sys::signal::{Signal, kill};
    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::{ForkResult, Pid, fork, getpid, getppid};
    use ringfeed::{
        Batch, BoxError, Dataset, ErrorKind, Importance, Layout, Mlp, Model, ParameterServer, Sample, Score,
        Start, Status, Strategy, Trainer,
    };
    use serde::{Deserialize, Serialize};

    const STRATEGIES: [&str; 5] = ["single", "sync", "async", "importance", "auto"];
    /// Holds a `Setup`, in a run of this executable that one of the tests has started.
    const SETUP: &str = "RINGFEED_TEST_SETUP";

    #[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
    enum Victim {
        Nobody,
        /// A process that reads, one that computes gradients, and the logger.
        Workers,
        Supervisor,
        Owner,
    }

    #[derive(Clone, Serialize, Deserialize)]
    struct Setup {
        strategy: String,
        victim: Victim,
        /// The run's folder. It also holds a file for each kill that has been done.
        folder: PathBuf,
        owner: i32,
    }

    impl Setup {
        fn new(strategy: &str, victim: Victim, folder: &Path) -> Self {
            Self {
                strategy: strategy.to_owned(),
                victim,
                folder: folder.to_owned(),
                owner: getpid().as_raw(),
            }
        }

        fn kill_once(&self, victim: Victim, occasion: &str, pid: Pid) {
            if self.victim == victim && File::create_new(self.folder.join(occasion)).is_ok() {
                kill(pid, Signal::SIGKILL).unwrap();
                loop {
                    nix::unistd::pause();
                }
            }
        }

        fn run_with(&self, start: Start) -> ringfeed::Result<ringfeed::Summary> {
            Trainer::run_with(trainer, self.clone(), &self.folder, start)
        }

        /// Runs `test` alone in another process, where it finds this setup.
        fn in_own_process(&self, test: &str) -> Output {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(["--test-threads=1", "--exact", &format!("trainers::{test}")]);
            command.env(SETUP, serde_json::to_string(self).unwrap()).output().unwrap()
        }

        fn given() -> Option<Self> {
            let given = serde_json::from_str(&std::env::var(SETUP).ok()?).unwrap();
            Some(Self { owner: getpid().as_raw(), ..given })
        }

        /// The model's file, and each line of the metrics as its step and loss.
        fn results(&self) -> (Vec<u8>, Vec<[String; 2]>) {
            let lines = std::fs::read_to_string(self.folder.join("metrics.jsonl")).unwrap();
            let lines = lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
            let metrics: Vec<_> =
                lines.map(|line| ["step", "loss"].map(|key| line[key].to_string())).collect();
            assert_eq!(metrics.len(), 30);
            (std::fs::read(self.folder.join("model.safetensors")).unwrap(), metrics)
        }
    }

    struct Waves(Setup);

    impl Dataset for Waves {
        fn len(&self) -> usize {
            80
        }

        fn layout(&self) -> Layout {
            Layout::new().field::<f32>("x", &[3]).field::<f32>("y", &[1])
        }

        fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
            if index == 17 {
                self.0.kill_once(Victim::Workers, "reading", getpid());
            }
            sample.set("x", &[1.0, 2.0, 3.0].map(|pace| (pace * index as f32).sin()))?;
            Ok(sample.set("y", &[(index as f32).cos()])?)
        }
    }

    struct Killer(Mlp, Setup);

    impl Model for Killer {
        fn parameter_count(&self) -> usize {
            self.0.parameter_count()
        }

        fn initialize(&self, seed: u64, parameters: &mut [f32]) {
            self.0.initialize(seed, parameters);
        }

        fn gradient(
            &mut self,
            parameters: &[f32],
            batch: &Batch,
            gradient: &mut [f32],
        ) -> Result<Score, BoxError> {
            if (batch.epoch(), batch.number()) == (1, 5) {
                self.1.kill_once(Victim::Workers, "learning", getpid());
                self.1.kill_once(Victim::Supervisor, "supervisor", getppid());
                self.1.kill_once(Victim::Owner, "owner", Pid::from_raw(self.1.owner));
            }
            self.0.gradient(parameters, batch, gradient)
        }

        fn evaluate(&mut self, parameters: &[f32], batch: &Batch) -> Result<Score, BoxError> {
            self.0.evaluate(parameters, batch)
        }
    }

    /// 30 steps. The strategies that usually depend on timing are set up so that they do not.
    fn trainer(setup: Setup) -> Result<Trainer<'static, Killer>, BoxError> {
        let strategy = match setup.strategy.as_str() {
            "single" => Strategy::single(),
            "sync" => Strategy::sync(3),
            "async" => ParameterServer::new(1).into(),
            "importance" => Importance::new().scorers(2).block_size(16).refresh_every(4).exact(true).into(),
            "auto" => Strategy::auto(),
            other => return Err(format!("there is no strategy `{other}`").into()),
        };
        let (model, data) = (Killer(Mlp::regressor(3, &[4], 1)?, setup.clone()), Waves(setup.clone()));
        let sink = move |step: u64, _: &[(String, f64)]| {
            if step == 10 {
                setup.kill_once(Victim::Workers, "logging", getpid());
            }
            Ok(())
        };
        Ok(Trainer::new(model, data)
            .strategy(strategy)
            .batch_size(8)
            .epochs(3)
            .workers(2)
            .log_every(1)
            .sink(sink))
    }

    /// Trains in a child, which has one thread and so may fork its workers.
    #[allow(unsafe_code)]
    fn train_by_forking(setup: &Setup) {
        // SAFETY: the test runs alone, and the harness's other thread holds no lock while it waits.
        let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
            let summary = trainer(setup.clone()).unwrap().run(&setup.folder, Start::New).unwrap();
            std::process::exit(if summary.status == Status::Finished { 0 } else { 1 });
        };
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
    }

    #[test]
    fn every_strategy_gives_the_forked_weights_whoever_is_killed() {
        if let Some(setup) = Setup::given() {
            return train_by_forking(&setup);
        }
        for strategy in STRATEGIES {
            let folders = [(); 3].map(|()| tempfile::tempdir().unwrap());
            let forked = Setup::new(strategy, Victim::Nobody, folders[0].path());
            let output = forked.in_own_process("every_strategy_gives_the_forked_weights_whoever_is_killed");
            assert!(output.status.success(), "{output:?}");
            for (victim, folder, kills) in
                [(Victim::Nobody, &folders[1], 0), (Victim::Workers, &folders[2], 3)]
            {
                let setup = Setup::new(strategy, victim, folder.path());
                let summary = std::thread::scope(|scope| scope.spawn(|| setup.run_with(Start::New)).join());
                assert_eq!(summary.unwrap().unwrap().restarts, kills, "{strategy}");
                assert_eq!(setup.results(), forked.results(), "{strategy}");
            }
        }
    }

    #[test]
    fn a_run_resumes_to_the_same_weights_after_its_supervisor_or_its_owner_is_killed() {
        if let Some(setup) = Setup::given() {
            panic!("the owner should have been killed: {:?}", setup.run_with(Start::New));
        }
        let folders = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let [undisturbed, supervisor, owner] =
            [(Victim::Nobody, 0), (Victim::Supervisor, 1), (Victim::Owner, 2)]
                .map(|(victim, number)| Setup::new("sync", victim, folders[number].path()));
        undisturbed.run_with(Start::New).unwrap();
        let error = supervisor.run_with(Start::New).unwrap_err();
        assert!(error.to_string().contains("the supervisor was killed"), "{error}");
        let output = owner
            .in_own_process("a_run_resumes_to_the_same_weights_after_its_supervisor_or_its_owner_is_killed");
        assert_eq!(output.status.code(), None, "{output:?}");
        for setup in [supervisor, owner] {
            setup.run_with(Start::Resume).unwrap();
            assert_eq!(setup.results(), undisturbed.results());
        }
    }

    #[test]
    fn the_folder_is_refused_to_another_run_meanwhile() {
        let make = |setup: Setup| {
            let lock = setup.folder.join(".lock");
            let observe =
                move |_: ringfeed::Event<'_>| assert!(File::open(&lock).unwrap().try_lock().is_err());
            Ok(trainer(setup)?.on_event(observe))
        };
        let folder = tempfile::tempdir().unwrap();
        Trainer::run_with(make, Setup::new("single", Victim::Nobody, folder.path()), &folder, Start::New)
            .unwrap();
    }

    #[test]
    fn a_trainer_that_fails_or_differs_in_the_supervisor_is_refused() {
        let make = |(setup, fails): (Setup, bool)| match setup.owner == getpid().as_raw() {
            true => trainer(setup),
            false if fails => Err("the disk is away".into()),
            false => Ok(trainer(setup)?.seed(1)),
        };
        for (fails, expected) in
            [(true, "cannot make the trainer: the disk is away"), (false, "other options")]
        {
            let folder = tempfile::tempdir().unwrap();
            let setup = Setup::new("single", Victim::Nobody, folder.path());
            let error = Trainer::run_with(make, (setup, fails), &folder, Start::New).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }

    #[test]
    fn forking_with_threads_is_refused_with_the_remedy() {
        let (_keep, idle) = std::sync::mpsc::channel::<()>();
        std::thread::spawn(move || idle.recv());
        let folder = tempfile::tempdir().unwrap();
        let trainer = trainer(Setup::new("single", Victim::Nobody, folder.path())).unwrap();
        let error = trainer.run(&folder, Start::New).unwrap_err();
        assert!(error.kind() == ErrorKind::Process && error.to_string().contains("run_with"), "{error}");
    }
}

#[cfg(feature = "cli")]
mod pipelines {
    use std::path::PathBuf;
    use std::process::Command;
    use std::time::{Duration, Instant};

    use nix::sys::signal::{Signal, kill};
    use nix::unistd::Pid;
    use ringfeed::BoxError;
    use ringfeed::pipeline::{Item, Pipeline, Queue, Report, Routine, Spec, Turn};

    #[derive(serde::Deserialize)]
    struct Count {
        to: u64,
    }

    impl Routine for Count {
        fn is_source(&self) -> bool {
            true
        }

        fn step(&mut self, turn: &mut Turn) -> Result<(), BoxError> {
            match turn.number() {
                row if row < self.to => turn.emit(Item::new().with("row", row as i64)),
                _ => turn.end(),
            }
            Ok(())
        }
    }

    fn counting(folder: PathBuf) -> Result<Pipeline<'static>, BoxError> {
        Ok(Pipeline::new()
            .register("count", |count: Count| Ok(count))
            .queue("rows", Queue::new(4))
            .routine("count", Spec::new("count").set("to", i64::MAX).output("rows"))
            .routine("write", Spec::new("write").set("path", folder.join("rows.csv")).input("rows"))
            .log_to(folder))
    }

    /// Runs `ringfeed ctl` on this process's pipeline, and returns what it prints if it succeeds.
    fn ctl(words: &str) -> Option<Vec<u8>> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ringfeed"));
        command.args(["ctl", "--pid", &std::process::id().to_string()]).args(words.split(' '));
        let output = command.output().unwrap();
        output.status.success().then_some(output.stdout)
    }

    fn report_once(holds: impl Fn(&Report) -> bool) -> Report {
        let started = Instant::now();
        loop {
            let report = ctl("list --json").map(|json| serde_json::from_slice(&json).unwrap());
            if let Some(report) = report.filter(&holds) {
                return report;
            }
            assert!(started.elapsed() < Duration::from_secs(60), "the pipeline did not get there");
        }
    }

    #[test]
    fn a_pipeline_runs_with_threads_through_kills_and_live_changes() {
        let (folder, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let path = folder.path().to_owned();
        let pipeline = std::thread::spawn(move || Pipeline::run_with(counting, path));
        let mut written = 0;
        for kills in 0..6 {
            let report = report_once(|report| {
                let are_running = report.components.iter().all(|component| component.pid.is_some());
                are_running && report.restarts == kills && report.routines[1].steps > written + 20
            });
            written = report.routines[1].steps;
            let victim = report.components[kills as usize % 2].pid.unwrap();
            kill(Pid::from_raw(victim as i32), Signal::SIGKILL).unwrap();
        }
        report_once(|report| report.restarts == 6);

        let refusal = counting(other.path().to_owned()).unwrap().run().unwrap_err();
        assert!(refusal.to_string().contains("run_with"), "{refusal}");
        let refusal = Pipeline::run_with(counting, other.path().to_owned()).unwrap_err();
        assert!(refusal.to_string().contains("one pipeline"), "{refusal}");

        for change in ["stop write", "start write", "set count.count to=0"] {
            assert!(ctl(change).is_some(), "`{change}` was refused");
        }
        let report = pipeline.join().unwrap().unwrap();
        let rows = std::fs::read_to_string(folder.path().join("rows.csv")).unwrap();
        let steps = report.routines[1].steps;
        assert!(steps >= written && rows.lines().skip(1).map(|row| row.parse::<u64>().unwrap()).eq(0..steps));
        let metrics = std::fs::read_to_string(folder.path().join("metrics.jsonl")).unwrap();
        let last: serde_json::Value = serde_json::from_str(metrics.lines().last().unwrap()).unwrap();
        assert_eq!(last["steps/write.write"].as_f64(), Some(steps as f64));
    }
}
