//! The worker processes, as the soak sees them.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::future::try_join_all;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::timeout;

use crate::history::{History, Log};
use crate::messages::{Assignment, Event, Order, WorkerId};

const WORKERS: usize = 4;
const OBEY_WITHIN: Duration = Duration::from_secs(30);

pub struct Crew {
    /// Oldest first.
    workers: Vec<Process>,
    next: Assignment,
}

impl Crew {
    pub fn start(first: Assignment) -> Result<Self> {
        let mut crew = Self { workers: Vec::new(), next: first };
        (0..WORKERS).try_for_each(|_| crew.add_worker())?;
        Ok(crew)
    }

    pub fn add_worker(&mut self) -> Result<()> {
        self.workers.push(Process::start(&self.next)?);
        self.next.id += 1;
        Ok(())
    }

    pub fn remove_oldest(&mut self) -> Process {
        self.workers.remove(0)
    }

    pub async fn order(&mut self, order: Order) -> Result<()> {
        try_join_all(self.workers.iter_mut().map(|worker| worker.order(&order))).await.map(drop)
    }

    pub async fn finish(mut self, history: &mut History) -> Result<()> {
        self.order(Order::Finish).await?;
        self.workers.into_iter().try_for_each(|worker| worker.kill(history))
    }
}

pub struct Process {
    pub id: WorkerId,
    child: KillOnDrop,
    done: UnboundedReceiver<()>,
    /// A thread of its own, so that a worker never waits to be heard.
    listener: JoinHandle<Result<Log>>,
}

impl Process {
    fn start(assignment: &Assignment) -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .args(["--worker", &serde_json::to_string(assignment)?])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .map(KillOnDrop)
            .context("cannot start a worker")?;
        let output = child.0.stdout.take().expect("it is piped");
        let (tell_done, done) = unbounded_channel();
        let listener = thread::spawn(move || listen(output, &tell_done));
        Ok(Self { id: assignment.id, child, done, listener })
    }

    pub async fn order(&mut self, order: &Order) -> Result<()> {
        let (id, input) = (self.id, self.child.0.stdin.as_mut().expect("it is piped"));
        let has_died = || format!("worker {id} has died");
        writeln!(input, "{}", serde_json::to_string(order)?).with_context(has_died)?;
        timeout(OBEY_WITHIN, self.done.recv())
            .await
            .with_context(|| format!("worker {id} has not carried out {order:?}"))?
            .with_context(has_died)
    }

    /// Like `kill -9`. What the worker has told goes into `history`.
    pub fn kill(self, history: &mut History) -> Result<()> {
        drop(self.child);
        let log = self.listener.join().map_err(|_| anyhow!("a listener has panicked"))??;
        history.add(log);
        Ok(())
    }
}

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn listen(output: ChildStdout, done: &UnboundedSender<()>) -> Result<Log> {
    let (mut output, mut line, mut log) = (BufReader::new(output), String::new(), Log::default());
    // A kill may cut the last line short.
    while output.read_line(&mut line)? > 0 && line.ends_with('\n') {
        match serde_json::from_str(&line)? {
            Event::Call(call) => log.calls.push(call),
            Event::Sample(sample) => log.samples.push(sample),
            Event::Done => _ = done.send(()),
        }
        line.clear();
    }
    Ok(log)
}
