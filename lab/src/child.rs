//! Copies of this program as child processes, spoken to in lines of JSON over their standard streams.
//!
//! A child exits when its input ends, so none outlives its parent, however the parent dies.

use std::{
    io::{self, BufRead, BufReader, Write},
    process::{self, Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::Instant,
};

use serde::{Serialize, de::DeserializeOwned};

use crate::failure::{Failure, Result};

/// Children that send events of type `E`. Dropping it ends them.
pub struct Children<E> {
    /// Each with whether it was killed on purpose.
    processes: Vec<(process::Child, Arc<AtomicBool>)>,
    sender: Sender<Result<E>>,
    events: Receiver<Result<E>>,
}

#[derive(Clone, Copy)]
pub struct Child(usize);

impl<E: DeserializeOwned + Send + 'static> Children<E> {
    #[allow(clippy::new_without_default, reason = "nothing needs one")]
    pub fn new() -> Self {
        let (sender, events) = mpsc::channel();
        Self { processes: Vec::new(), sender, events }
    }

    /// `name` is what errors call the child.
    pub fn spawn(&mut self, command: &str, name: &'static str) -> Result<Child> {
        let process =
            Command::new(std::env::current_exe()?).arg(command).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process =
            process.map_err(|error| Failure::runtime(format!("the {name} cannot be started ({error})")))?;
        let stdout = process.stdout.take().expect("it is piped");
        let sender = self.sender.clone();
        let killed = Arc::new(AtomicBool::new(false));
        self.processes.push((process, killed.clone()));
        thread::spawn(move || {
            for line in BufReader::new(stdout).lines().map_while(Result::ok) {
                match serde_json::from_str(&line) {
                    Err(_) if killed.load(SeqCst) => {}
                    event => drop(sender.send(event.unwrap_or_else(|error| Err(error.into())))),
                }
            }
            if !killed.load(SeqCst) {
                let _ =
                    sender.send(Err(Failure::runtime(format!("the {name} died; was it killed, or out of memory?"))));
            }
        });
        Ok(Child(self.processes.len() - 1))
    }

    pub fn process_id(&self, child: Child) -> u32 {
        self.processes[child.0].0.id()
    }

    /// Its end is no failure. It must get no more orders.
    pub fn kill(&mut self, child: Child) {
        let (process, killed) = &mut self.processes[child.0];
        killed.store(true, SeqCst);
        let _ = process.kill().and_then(|()| process.wait());
    }

    pub fn order(&mut self, child: Child, order: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(order)? + "\n";
        // If the child has gone, the next event says why.
        let _ = self.processes[child.0].0.stdin.as_mut().expect("it is piped").write_all(line.as_bytes());
        Ok(())
    }

    /// The next event from any child, or the first failure of one. It is none once `deadline` has passed.
    pub fn next(&self, deadline: Instant) -> Result<Option<E>> {
        match self.events.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(event) => event.map(Some),
            Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => Ok(None),
        }
    }
}

impl<E> Drop for Children<E> {
    fn drop(&mut self) {
        self.processes.iter_mut().for_each(|(process, _)| drop(process.kill()));
        self.processes.iter_mut().for_each(|(process, _)| drop(process.wait()));
    }
}

/// A child's view of its parent.
pub struct Parent(Receiver<String>);

impl Parent {
    pub fn order<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_str(&self.0.recv().map_err(Failure::runtime)?)?)
    }

    pub fn tell(&self, event: &impl Serialize) -> Result<()> {
        report(Ok(event))
    }
}

/// Tells the parent an event or a failure, from any thread.
pub fn report(line: Result<impl Serialize>) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&line)?)?)
}

/// Runs a child's `work`, reports its failure to the parent, and stays until the parent lets it go.
pub fn serve(work: fn(&Parent) -> Result<()>) -> Result<()> {
    let (sender, orders) = mpsc::channel();
    thread::spawn(move || {
        io::stdin().lines().map_while(Result::ok).for_each(|line| drop(sender.send(line)));
        process::exit(0);
    });
    let parent = Parent(orders);
    if let Err(failure) = work(&parent) {
        report(Err::<(), _>(failure))?;
    }
    parent.0.iter().for_each(drop);
    Ok(())
}

/// A secret for one family of processes, so that no other user of this host can join them.
pub fn new_secret() -> Result<Vec<u8>> {
    let mut secret = vec![0; 32];
    getrandom::fill(&mut secret).map_err(Failure::runtime)?;
    Ok(secret)
}
