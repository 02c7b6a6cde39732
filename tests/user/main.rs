//! The tests that run as an unprivileged user.

mod agents;
mod bad_archives;
mod bootstrap;
mod commands;
mod crashes;
mod delivery;
mod ending;
mod examples;
mod files;
mod hops;
mod isolation;
mod limits;
mod mail;
mod network;
mod peers;
mod promises;
mod queue;
mod reader;
mod repositories;
mod sending;
mod ssh_settings;
mod standard_streams;
mod states;
mod streams;
mod way_back;
mod workers;
