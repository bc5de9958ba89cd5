//! A primary, its replica and a Sentinel, and the things that can be done to them.

use std::path::Path;

use anyhow::{Result, ensure};
use test_servers::{Redis, Sentinel, wait_until};

/// Sentinel is kept patient, or else every freeze and kill would turn into a failover.
const PATIENT_MS: &str = "600000";
const IMPATIENT_MS: &str = "1000";

const FILLER_BYTES: u64 = 1 << 20;
const ROOM_BYTES: u64 = 4 * FILLER_BYTES;

pub struct Deployment {
    group: Sentinel,
    /// The primary's place in `group.servers`.
    primary: usize,
    fillers: Vec<String>,
}

impl Deployment {
    pub fn start() -> Result<Self> {
        let deployment = Self { group: Sentinel::start(), primary: 0, fillers: Vec::new() };
        deployment.set_patience(PATIENT_MS)?;
        Ok(deployment)
    }

    pub fn url(&self) -> String {
        self.group.url()
    }

    pub fn primary(&self) -> &Redis {
        &self.group.servers[self.primary]
    }

    fn replica(&self) -> &Redis {
        &self.group.servers[1 - self.primary]
    }

    pub fn has(&self, key: &str) -> bool {
        self.primary().command(&["EXISTS", key]) == "1"
    }

    pub fn save_snapshot(&self) -> Result<()> {
        run(self.primary(), &["SAVE"])
    }

    /// Replication leaves snapshots behind too.
    pub fn delete_snapshot(&self) -> Result<()> {
        let setting = self.primary().command(&["CONFIG", "GET", "dir"]);
        let snapshot = Path::new(setting.trim_start_matches("dir\n")).join("dump.rdb");
        if snapshot.exists() {
            std::fs::remove_file(snapshot)?;
        }
        Ok(())
    }

    pub fn kill(&mut self) {
        self.group.servers.iter_mut().for_each(Redis::kill);
    }

    /// The primary comes back with its snapshot, if it has one.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        self.group.servers[self.primary].restart();
        // A server starts in the role that it first had.
        run(self.primary(), &["REPLICAOF", "NO", "ONE"])?;
        self.restart_replica()
    }

    /// From now on the replica misses every delete.
    pub fn stop_replication(&self) -> Result<()> {
        run(self.replica(), &["CONFIG", "SET", "masterauth", "refused"])?;
        self.primary().command(&["CLIENT", "KILL", "TYPE", "replica"]);
        Ok(())
    }

    /// Kills the primary, waits for Sentinel to promote the replica, and gives that a replica.
    pub fn fail_over(&mut self) -> Result<()> {
        self.group.servers[self.primary].kill();
        self.set_patience(IMPATIENT_MS)?;
        self.primary = 1 - self.primary;
        wait_until("Sentinel has promoted the replica", || self.group.primary() == self.primary);
        self.set_patience(PATIENT_MS)?;
        run(self.primary(), &["CONFIG", "SET", "masterauth", ""])?;
        self.restart_replica()
    }

    pub fn cut_subscriptions(&self) {
        self.primary().command(&["CLIENT", "KILL", "TYPE", "pubsub"]);
    }

    pub fn limit_memory(&self) -> Result<()> {
        let limit = self.primary().info("used_memory").parse::<u64>()? + ROOM_BYTES;
        run(self.primary(), &["CONFIG", "SET", "maxmemory", &limit.to_string()])
    }

    /// Writes another program's values until Redis refuses them.
    pub fn fill_memory(&mut self) -> Result<()> {
        loop {
            let key = format!("filler:{}", self.fillers.len());
            let reply = self.primary().command(&["SETRANGE", &key, &FILLER_BYTES.to_string(), "."]);
            if reply.starts_with("OOM") {
                return Ok(());
            }
            ensure!(reply.parse::<u64>().is_ok(), "cannot fill Redis: {reply}");
            self.fillers.push(key);
        }
    }

    pub fn free_memory(&mut self) -> Result<()> {
        for key in std::mem::take(&mut self.fillers) {
            self.primary().command(&["DEL", &key]);
        }
        run(self.primary(), &["CONFIG", "SET", "maxmemory", "0"])
    }

    fn restart_replica(&mut self) -> Result<()> {
        self.group.servers[1 - self.primary].restart();
        run(self.replica(), &["REPLICAOF", "127.0.0.1", &self.primary().port.to_string()])?;
        wait_until("the replica is in sync", || self.replica().info("master_link_status") == "up");
        Ok(())
    }

    fn set_patience(&self, millis: &str) -> Result<()> {
        run(&self.group.sentinel, &["SENTINEL", "SET", "main", "down-after-milliseconds", millis])
    }
}

fn run(server: &Redis, command: &[&str]) -> Result<()> {
    let reply = server.command(command);
    ensure!(reply.starts_with("OK"), "Redis refuses {command:?}: {reply}");
    Ok(())
}
