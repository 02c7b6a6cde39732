//! Running a command, and asserting on what it did.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{eventually, until};

pub trait Run {
    /// Starts it with `stdin`, and keeps its output.
    fn start_with(&mut self, stdin: impl Into<Stdio>) -> Running;

    fn start(&mut self) -> Running {
        self.start_with(Stdio::null())
    }

    #[track_caller]
    fn run(&mut self) -> Ran {
        self.start().wait()
    }

    /// Runs it with `input` on standard input.
    #[track_caller]
    fn feed(&mut self, input: impl AsRef<[u8]>) -> Ran {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input.as_ref()).and_then(|()| file.rewind()).unwrap();
        self.start_with(file).wait()
    }
}

impl Run for Command {
    fn start_with(&mut self, stdin: impl Into<Stdio>) -> Running {
        let output = [(); 2].map(|()| tempfile::tempfile().unwrap());
        self.stdin(stdin).stdout(output[0].try_clone().unwrap());
        let child = self.stderr(output[1].try_clone().unwrap()).spawn();
        let child = child.unwrap_or_else(|error| panic!("can't run {self:?}: {error}"));
        Running { command: format!("{self:?}"), child, output }
    }
}

/// Dropping it kills it.
pub struct Running {
    command: String,
    pub child: Child,
    output: [File; 2],
}

impl Running {
    fn bytes(&self, stream: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.output[stream].metadata().unwrap().len() as usize];
        self.output[stream].read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }

    /// Standard output so far, then standard error.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&[self.bytes(0), self.bytes(1)].concat()).into_owned()
    }

    /// Waits until it has written `words` to either stream.
    #[track_caller]
    pub fn hear(mut self, words: &str) -> Self {
        until(&format!("{} said {words:?}", self.command), || {
            let (ended, output) = (self.child.try_wait().unwrap().is_some(), self.output());
            assert!(!ended || output.contains(words), "{} ended with {output}", self.command);
            output.contains(words)
        });
        self
    }

    pub fn signal(self, signal: Signal) -> Self {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self
    }

    #[track_caller]
    pub fn wait(mut self) -> Ran {
        let status =
            eventually(&format!("{} ended", self.command), || self.child.try_wait().unwrap());
        Ran {
            command: self.command.clone(),
            status: status.code().unwrap_or_else(|| -status.signal().unwrap()),
            stdout: String::from_utf8_lossy(&self.bytes(0)).into_owned(),
            stderr: String::from_utf8_lossy(&self.bytes(1)).into_owned(),
            bytes: self.bytes(0),
            report: Value::Null,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Ran {
    command: String,
    /// Negative for a signal.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    /// Standard output, unchanged.
    pub bytes: Vec<u8>,
    /// Of a run through [`crate::Lab::dago_run`].
    pub report: Value,
}

impl Ran {
    #[track_caller]
    fn expect(self, holds: bool, wanted: String) -> Self {
        let Self { command, status, stdout, stderr, report, .. } = &self;
        assert!(
            holds,
            "wanted {wanted}\nfrom {command}\nstatus {status}\nstdout {stdout:.3000}\nstderr {stderr:.3000}\nreport {report}"
        );
        self
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        let holds = self.status == status;
        self.expect(holds, format!("status {status}"))
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn fails(self) -> Self {
        let holds = self.status != 0;
        self.expect(holds, "a failure".into())
    }

    /// Standard output is just this.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        let holds = self.stdout == text;
        self.expect(holds, format!("the output {text:?}"))
    }

    /// Either stream has these words.
    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        let holds = self.stdout.contains(words) || self.stderr.contains(words);
        self.expect(holds, format!("the words {words:?}"))
    }

    #[track_caller]
    pub fn never_says(self, words: &str) -> Self {
        let holds = !self.stdout.contains(words) && !self.stderr.contains(words);
        self.expect(holds, format!("no {words:?}"))
    }

    /// DAGO refused, with these words.
    #[track_caller]
    pub fn refuses(self, words: &str) -> Self {
        self.exits(125).says(words)
    }

    /// The report's `key` has this value.
    #[track_caller]
    pub fn reports(self, key: &str, value: impl Into<Value>) -> Self {
        let value = value.into();
        let holds = self.report[key] == value;
        self.expect(holds, format!("{key} = {value}"))
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let parsed = serde_json::from_str::<Value>(&self.stdout).ok();
        self.expect(parsed.is_some(), "JSON".into());
        parsed.unwrap()
    }

    /// The output of a command that succeeded, trimmed.
    #[track_caller]
    pub fn line(self) -> String {
        self.ok().stdout.trim().to_owned()
    }
}
