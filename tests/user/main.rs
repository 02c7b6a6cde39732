//! The tests that run as an unprivileged user.

mod delivery;
