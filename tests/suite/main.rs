//! The library as its users see it: one module for each promise or feature, in one binary so
//! that it links once.

#[macro_use]
mod world;

mod batches;
mod connections;
mod crowds;
mod dead_writers;
mod delivery;
mod dependencies;
mod deployments;
mod distance;
mod expiry;
mod hosted;
mod keys;
mod known_keys;
mod lifetimes;
mod limits;
mod notices;
mod operation;
mod outages;
mod runtimes;
mod setup;
mod shards;
mod signatures;
mod snapshots;
mod stale;
mod switches;
mod tasks;
mod tls;
mod transactions;
mod values;
mod verified;
mod writers;
