//! `--slurm`, on a real cluster. The suite runs as root to start that, and DAGO runs as the account.

mod ends;
mod images;
mod runs;
mod sandboxes;
