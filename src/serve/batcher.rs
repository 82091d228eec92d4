//! Cuts requests into jobs, and puts the answers together by row offset, in whatever order they come.
//!
//! Small requests share a job, and gather while the workers have one each. Large ones take turns with a
//! part each, and have a limit on jobs of their own, so a small one waits for two parts at most.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::oneshot;

use crate::error::{Error, ErrorKind, Result, warn};
use crate::jobs::{JobResult, Scheduler, SharedScheduler};
use crate::process::BoardKind;
use crate::tables::{Encoding, Rows};

/// A job has fewer rows if their inputs would be more than this.
const MAX_INPUTS: usize = 1 << 20;

type Reply = oneshot::Sender<Result<Vec<f64>>>;

/// Where the server leaves requests for the batcher.
pub(super) struct RequestQueue {
    /// The requests that the batcher has not taken yet, or `None` once the batcher has ended.
    waiting: Mutex<Option<Vec<(Rows, Reply)>>>,
    pub scheduler: SharedScheduler,
    /// The jobs that the workers have done.
    pub batches: AtomicU64,
}

impl RequestQueue {
    pub fn new(scheduler: SharedScheduler) -> Self {
        scheduler.board().describe(BoardKind::Service, None);
        Self { waiting: Some(Vec::new()).into(), scheduler, batches: 0.into() }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Option<Vec<(Rows, Reply)>>) -> T) -> T {
        change(&mut self.waiting.lock().expect("nothing panics while it is held"))
    }

    /// What the predictor answers for each row.
    pub async fn ask(&self, rows: Rows) -> Result<Vec<f64>> {
        let (reply, answers) = oneshot::channel();
        self.change(|waiting| waiting.as_mut().map(|waiting| waiting.push((rows, reply))));
        self.scheduler.wake();
        answers.await.unwrap_or_else(|_| Err(Error::new(ErrorKind::Process, "the workers have ended")))
    }

    pub fn close(&self) {
        self.change(Option::take);
        self.scheduler.wake();
    }
}

struct Request {
    rows: Rows,
    reply: Reply,
    answers: Vec<f64>,
    /// The rows that have been given to a job, and those that have come back.
    sent: usize,
    answered: usize,
}

/// Requests of one size class, and the jobs that they have under way.
#[derive(Default)]
struct SizeClass {
    queue: VecDeque<u64>,
    jobs: usize,
}

/// Which rows of which requests a job has, in order, and from which size class.
struct JobRows {
    pieces: Vec<(u64, Range<usize>)>,
    is_large: bool,
}

struct Batcher<'a> {
    workers: usize,
    encoding: &'a Encoding,
    batch_size: usize,
    requests: HashMap<u64, Request>,
    /// The small requests and the large ones.
    classes: [SizeClass; 2],
    job_rows: HashMap<u64, JobRows>,
    numbers: std::ops::RangeFrom<u64>,
    inputs: Vec<f32>,
}

/// Runs until the queue is closed, or the workers are lost.
pub(super) fn run(queue: &RequestQueue, encoding: &Encoding, batch_size: usize) -> Result<()> {
    let (workers, batch_size) =
        (queue.scheduler.board().workers().len(), batch_size.min(MAX_INPUTS / encoding.inputs).max(1));
    let (requests, classes, job_rows, inputs) = Default::default();
    let mut batcher =
        Batcher { workers, encoding, batch_size, requests, classes, job_rows, numbers: 0.., inputs };
    let turn = |ended: Vec<_>, warnings: Vec<String>| {
        for warning in &warnings {
            warn(warning);
        }
        queue.batches.fetch_add(ended.len() as u64, Relaxed);
        for (job, result) in ended {
            batcher.receive(job, result);
        }
        let Some(arrivals) = queue.change(|waiting| waiting.as_mut().map(std::mem::take)) else {
            return false;
        };
        for (rows, reply) in arrivals {
            batcher.admit(rows, reply);
        }
        queue.scheduler.with(|scheduler| batcher.send(scheduler)).is_ok()
    };
    let outcome = queue.scheduler.tend(turn, |sleep| sleep());
    queue.close();
    drop(batcher);
    queue.scheduler.close()();
    outcome
}

impl Batcher<'_> {
    fn number(&mut self) -> u64 {
        self.numbers.next().expect("the range has no end")
    }

    fn admit(&mut self, rows: Rows, reply: Reply) {
        let (number, answers) = (self.number(), vec![0.0; rows.count() * self.encoding.answer_width()]);
        self.classes[usize::from(rows.count() > self.batch_size)].queue.push_back(number);
        self.requests.insert(number, Request { rows, reply, answers, sent: 0, answered: 0 });
    }

    fn send(&mut self, scheduler: &mut Scheduler) {
        let workers = self.workers;
        for (class, max_jobs) in [(0, workers), (1, 2 * workers)] {
            while self.classes[class].jobs < max_jobs
                && scheduler.has_room()
                && !self.classes[class].queue.is_empty()
            {
                let (job, pieces) = (self.number(), self.cut(class));
                if pieces.is_empty() {
                    continue;
                }
                self.classes[class].jobs += 1;
                self.job_rows.insert(job, JobRows { pieces, is_large: class == 1 });
                if let Err(error) = scheduler.submit_bytes(job, bytemuck::cast_slice(&self.inputs)) {
                    self.receive(job, JobResult::Failed(error));
                }
            }
        }
    }

    /// Takes up to a batch of rows from the front of a size class, and leaves their inputs in `inputs`.
    fn cut(&mut self, class: usize) -> Vec<(u64, Range<usize>)> {
        let (queue, mut pieces, mut room) = (&mut self.classes[class].queue, Vec::new(), self.batch_size);
        self.inputs.clear();
        while room > 0
            && let Some(number) = queue.pop_front()
        {
            // The request may have failed, or its client may have gone.
            let Some(request) = self.requests.get_mut(&number).filter(|request| !request.reply.is_closed())
            else {
                self.requests.remove(&number);
                continue;
            };
            let rows = request.sent..request.rows.count().min(request.sent + room);
            request.rows.scale(rows.clone(), self.encoding, &mut self.inputs);
            (request.sent, room) = (rows.end, room - rows.len());
            match (request.sent < request.rows.count(), class) {
                (true, 0) => queue.push_front(number),
                (true, _) => queue.push_back(number),
                (false, _) => {}
            }
            pieces.push((number, rows));
        }
        pieces
    }

    fn receive(&mut self, job: u64, result: JobResult) {
        let JobRows { pieces, is_large } = self.job_rows.remove(&job).expect("every job has its rows");
        self.classes[usize::from(is_large)].jobs -= 1;
        let outcome = match &result {
            JobResult::Done { bytes, note } => Ok(bytemuck::cast_slice::<_, f64>(&bytes[..note.start])),
            JobResult::Lost { history, .. } => Err(Error::new(ErrorKind::Process, history.join("; "))),
            JobResult::Failed(error) => Err(error.clone()),
        };
        let (width, mut offset) = (self.encoding.answer_width(), 0);
        for (number, rows) in pieces {
            offset += rows.len() * width;
            let Some(request) = self.requests.get_mut(&number) else { continue };
            if let Ok(answers) = outcome {
                let place = &mut request.answers[rows.start * width..rows.end * width];
                place.copy_from_slice(&answers[offset - place.len()..offset]);
                request.answered += rows.len();
            }
            if outcome.is_err() || request.answered == request.rows.count() {
                let Request { reply, answers, .. } =
                    self.requests.remove(&number).expect("it was just found");
                let _ = reply.send(outcome.clone().map(|_| answers));
            }
        }
    }
}
