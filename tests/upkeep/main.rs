//! Diagnosing and watching a host.
