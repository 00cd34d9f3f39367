//! Starting a cluster's processes, and talking to its router.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::{TINY, kvfabric};

pub(crate) const PATIENCE: Duration = Duration::from_secs(90);
pub(crate) const TEXT: &str = "/v1/completions";
pub(crate) const CHAT: &str = "/v1/chat/completions";

pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never came true that {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Runs `count` of them at once.
pub(crate) fn together<T: Send>(count: usize, one: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let one = &one;
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..count).map(|index| scope.spawn(move || one(index))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A greedy request for exactly `max_tokens`, whose prompt shares no block with that of another seed.
pub(crate) fn request(seed: usize, tokens: usize, max_tokens: usize) -> Value {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let prompt = Vec::from_iter((0..tokens).map(|_| random.u32(3..259)));
    json!({ "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true, "return_token_ids": true })
}

pub(crate) fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

pub(crate) fn tokens(response: &Value) -> &Value {
    &response["choices"][0]["token_ids"]
}

/// The tiny model with a context so long that an answer which fills it outlasts any test.
pub(crate) fn endless_model() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in fs::read_dir(TINY).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let config = fs::read_to_string(format!("{TINY}/config.json")).unwrap().replace("1024", "262144");
    fs::write(folder.path().join("config.json"), config).unwrap();
    folder
}

/// Dropping it kills it.
pub(crate) struct Process {
    child: Child,
    /// What it printed once it was ready.
    pub(crate) ready: Value,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        Self { child: command.spawn().unwrap(), ready: Value::Null }
    }

    pub(crate) fn start(command: &mut Command) -> Self {
        Self::start_logging(command.arg("--json"), Stdio::piped())
    }

    pub(crate) fn start_logging(command: &mut Command, log: Stdio) -> Self {
        let command = command.env_remove("KVFABRIC_API_KEY").stderr(log);
        let (mut process, mut line) = (Self::spawn(command.stdout(Stdio::piped())), String::new());
        // Through the test's own output, which is shown only if it fails.
        if let Some(log) = process.child.stderr.take().map(BufReader::new) {
            thread::spawn(move || log.lines().map_while(Result::ok).for_each(|line| eprintln!("{line}")));
        }
        BufReader::new(process.child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        process.ready = serde_json::from_str(&line).expect("it said that it is ready");
        process
    }

    pub(crate) fn address(&self) -> &str {
        self.ready["address"].as_str().unwrap()
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn wait(&mut self) -> ExitStatus {
        eventually("the process ends", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The command with these defaults, as far as `flags` do not set them.
pub(crate) fn command(name: &str, defaults: &[[&str; 2]], flags: &[&str]) -> Command {
    let mut command = kvfabric(&[name]);
    let defaults = [&[["--model", TINY]], defaults].concat();
    command.args(defaults.iter().filter(|[flag, _]| !flags.contains(flag)).flatten()).args(flags);
    command
}

pub(crate) fn worker_command(role: &str, flags: &[&str]) -> Command {
    command(
        "worker",
        &[["--role", role], ["--listen", "127.0.0.1:0"], ["--threads", "1"], ["--kv-dtype", "f32"]],
        flags,
    )
}

pub(crate) fn worker(role: &str, flags: &[&str]) -> Process {
    Process::start(&mut worker_command(role, flags))
}

pub(crate) struct Server {
    pub(crate) process: Process,
    pub(crate) url: String,
    pub(crate) agent: ureq::Agent,
}

impl Server {
    pub(crate) fn new(command: &mut Command) -> Self {
        Self::of(Process::start(command))
    }

    pub(crate) fn of(process: Process) -> Self {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(PATIENCE)).max_idle_connections(0).build().into();
        Self { url: process.ready["url"].as_str().unwrap().into(), process, agent }
    }

    pub(crate) fn serve(flags: &[&str]) -> Self {
        Self::new(&mut command("serve", &[["--port", "0"], ["--kv-dtype", "f32"], ["--served-model-name", "m"]], flags))
    }

    /// It returns once the workers have joined and linked.
    pub(crate) fn router(workers: &[&Process], flags: &[&str]) -> Self {
        let addresses = Vec::from_iter(workers.iter().map(|worker| worker.address())).join(",");
        let server = Self::new(&mut command("router", &[["--port", "0"], ["--workers", &addresses]], flags));
        server.await_workers(workers.len());
        server
    }

    /// Waits until there are exactly so many, and every pair has its link.
    pub(crate) fn await_workers(&self, count: usize) {
        eventually("the workers have joined and linked", || {
            let workers = self.workers();
            let decode = workers.iter().filter(|worker| worker["role"] == "decode").count();
            let linked =
                |worker: &Value| worker["role"] == "decode" || worker["links"].as_array().unwrap().len() == decode;
            workers.len() == count && workers.iter().all(linked)
        });
    }

    pub(crate) fn get(&self, path: &str) -> (u16, String) {
        let mut response = self.agent.get(format!("{}{path}", self.url)).call().unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    pub(crate) fn document(&self, path: &str) -> Value {
        serde_json::from_str(&self.get(path).1).unwrap()
    }

    pub(crate) fn post(&self, path: &str, body: impl AsRef<[u8]>) -> (u16, Value) {
        let mut response = self.agent.post(format!("{}{path}", self.url)).send(body.as_ref()).unwrap();
        (response.status().as_u16(), serde_json::from_reader(response.body_mut().as_reader()).unwrap())
    }

    pub(crate) fn ask(&self, path: &str, body: &Value) -> Value {
        let (status, response) = self.post(path, body.to_string());
        assert_eq!(status, 200, "{response}");
        response
    }

    /// The events, with `[DONE]` as a text. Dropping them hangs up.
    pub(crate) fn stream(&self, path: &str, body: &Value) -> impl Iterator<Item = Value> + use<> {
        let body = with(body.clone(), json!({ "stream": true })).to_string();
        let response = self.agent.post(format!("{}{path}", self.url)).send(body).unwrap();
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let lines = BufReader::new(response.into_body().into_reader()).lines().map(Result::unwrap);
        let event = |data: &str| serde_json::from_str(data).unwrap_or(json!(data));
        lines.filter_map(move |line| line.strip_prefix("data: ").map(event))
    }

    pub(crate) fn workers(&self) -> Vec<Value> {
        self.document("/workers").as_array().unwrap().clone()
    }

    pub(crate) fn worker(&self, process: &Process) -> Value {
        self.workers().into_iter().find(|worker| worker["address"] == process.address()).unwrap_or_default()
    }

    /// The sum of the series whose line starts like this.
    pub(crate) fn metric(&self, start: &str) -> f64 {
        let (page, start) = (self.get("/metrics").1, format!("kvfabric_{start}"));
        page.lines()
            .filter(|line| line.starts_with(&start))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    pub(crate) fn assert_nothing_is_held(&self) {
        eventually("no job or page is left", || {
            let idle = |worker: &Value| worker["jobs"] == 0 && worker["pages"]["held"] == 0;
            self.workers().iter().all(idle) && self.metric("requests_under_way") == 0.0
        });
    }
}
