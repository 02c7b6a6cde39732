//! A byte stream to `dago-run` in a Slurm job: the standard streams of `srun`. The job lasts as long as
//! `srun` does, and that ends with us.

mod fate;
mod options;
mod queue;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use dago_common::sha256;
use dago_common::units::Size;
use dago_common::wait::{self, Timed, Watch};
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

pub use self::fate::Fate;
pub use self::queue::Output;
use crate::bootstrap::{FLAG, MARK, READY, check_machine, read_marked_line, read_static};

/// Follows [`FLAG`] on a node. Then come the folder on its disk, and what the copy is to do.
pub const NODE: &str = "node";
/// Slurm's name for the node that a job runs on.
pub const NODE_NAME: &str = "SLURMD_NODENAME";

/// For `sh`. The folder is the account's alone, and a copy gets its name only once its hash is right.
const SCRIPT: &str = r#"
say() { printf '\n%s %s\n' "$mark" "$*"; }
stop() { say "stop $*"; exit 1; }
PATH=/usr/bin:/bin:$PATH
say "job $SLURM_JOB_ID $SLURMD_NODENAME"
read -r hash size || exit
top=${DAGO_NODE_FOLDER:-${SLURM_TMPDIR:-${TMPDIR:-/tmp}}}/dago-$uid
folder=$top/$SLURMD_NODENAME; file=$folder/programs/$hash/dago-run
elsewhere="set DAGO_NODE_FOLDER to a folder on the nodes' own disks"
[ -d "$top" ] || (umask 077; mkdir -p "$top") || stop "$top cannot be made; $elsewhere"
[ -O "$top" ] && [ ! -L "$top" ] || stop "another user owns $top; $elsewhere"
whole() { [ -f "$file" ] && [ "$(wc -c <"$file")" -eq "$size" ]; }
whole || {
    find "${file%/*}" -name 'dago-run.*' -mmin +60 -delete 2>/dev/null
    (umask 077; mkdir -p "${file%/*}") && new=$(mktemp "$file.XXXXXX") || stop "$folder cannot be written; $elsewhere"
    say "copy $(uname -sm)"
    head -c "$size" >"$new" && [ "$(sha256sum <"$new")" = "$hash  -" ] ||
        { rm -f "$new"; stop "the copy in $folder has the wrong hash; is the disk full?"; }
    chmod 700 "$new"; sync "$new"; ln "$new" "$file" 2>/dev/null || whole || mv -f "$new" "$file"; rm -f "$new"
}
[ -x "$file" ] || stop "no program may run from $top (noexec); $elsewhere"
exec "$file" "$flag" "$node" "$folder" $mode
"#;

/// All that a job gets of the caller's environment.
const EXPORTED: &str =
    "HOME,DAGO_NODE_FOLDER,HTTPS_PROXY,https_proxy,NO_PROXY,no_proxy,SSL_CERT_FILE";
/// Inside another job, the rest of Slurm's variables describe that one, and would make ours a step of it.
const SETTINGS: [&str; 10] = [
    "CONF",
    "CONF_SERVER",
    "CLUSTERS",
    "JWT",
    "ACCOUNT",
    "PARTITION",
    "QOS",
    "RESERVATION",
    "CONSTRAINT",
    "WCKEY",
];
/// Between two questions about a pending job. The controller has a whole cluster to answer.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(60)];
/// How long `srun` gets to end, by itself and then after SIGTERM.
const GRACE: Duration = Duration::from_secs(5);
const MAX_WORDS: usize = 20;

/// What is asked of Slurm.
pub struct Request<'a> {
    pub memory: Size,
    pub cpus: u32,
    pub time: Duration,
    /// The user's own, which override those.
    pub options: &'a [String],
    /// What the copy is to do: nothing for one run, or a word.
    pub mode: &'a str,
}

/// Dropping it cancels the job.
pub struct Job {
    srun: Child,
    /// Neither blocks. `None` once it is closed.
    streams: Option<(File, File)>,
    /// The last lines of `srun`'s standard error.
    words: Arc<Mutex<Vec<String>>>,
    listener: Option<JoinHandle<()>>,
    id: Option<String>,
    /// Whether Slurm may lower its time limit to fit.
    has_time_min: bool,
    /// Empty while the job is pending.
    pub node: String,
}

impl Job {
    pub fn submit(request: &Request) -> Result<Self> {
        let (mut srun, options) =
            (Command::new("srun"), options::as_single_words(request.options)?);
        let asks_memory = options
            .iter()
            .any(|option| option.starts_with("--mem") && !option.starts_with("--mem-bind"));
        let has_time_min = options.iter().any(|option| option.starts_with("--time-m"));
        srun.args((!asks_memory).then(|| format!("--mem={}M", request.memory.0.div_ceil(1 << 20))));
        srun.arg(format!("--cpus-per-task={}", request.cpus));
        srun.arg(format!("--time={}", request.time.as_secs().div_ceil(60)));
        srun.args(["--job-name=dago", "--mpi=none", &format!("--export={EXPORTED}")]).args(options);
        // Without --unbuffered, Slurm holds output back until a line ends. It comes twice, since an
        // option that lacks its value takes the next word.
        srun.args(["--unbuffered", "--nodes=1", "--ntasks=1", "--unbuffered", "/bin/sh", "-c"]);
        let (uid, mode) = (rustix::process::geteuid().as_raw(), request.mode);
        srun.arg(format!("mark={MARK} flag={FLAG} node={NODE} uid={uid} mode={mode}{SCRIPT}"));
        let is_of_outer_job =
            |name: &str| name.strip_prefix("SLURM_").is_some_and(|rest| !SETTINGS.contains(&rest));
        for (name, _) in std::env::vars_os().filter(|_| std::env::var_os("SLURM_JOB_ID").is_some())
        {
            name.to_str().filter(|name| is_of_outer_job(name)).map(|name| srun.env_remove(name));
        }
        options::VARIABLES.iter().for_each(|name| _ = srun.env_remove(name));
        // In a group of its own, since it takes one Ctrl-C for a question.
        srun.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        dago_sys::signal_at_our_end(&mut srun, Signal::TERM);
        let mut srun = srun.spawn().context(
            "can't run srun; use --slurm on a cluster's login node, or name that node as the host",
        )?;

        let input = OwnedFd::from(srun.stdout.take().context("no pipe")?);
        let output = OwnedFd::from(srun.stdin.take().context("no pipe")?);
        [&input, &output].into_iter().try_for_each(|pipe| rustix::io::ioctl_fionbio(pipe, true))?;
        let (errors, words) =
            (srun.stderr.take().context("no pipe")?, Arc::new(Mutex::new(Vec::new())));
        let kept = words.clone();
        let listener = std::thread::spawn(move || {
            for line in BufReader::new(errors).split(b'\n').map_while(Result::ok) {
                let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
                kept.push(format!("{:.500}", String::from_utf8_lossy(&line).trim()));
                (kept.len() > MAX_WORDS).then(|| kept.remove(0));
            }
        });
        Ok(Self {
            srun,
            streams: Some((input.into(), output.into())),
            words,
            listener: Some(listener),
            id: None,
            has_time_min,
            node: String::new(),
        })
    }

    /// Waits until the job runs a copy of `program`. `note` hears why it is pending, when that changes.
    pub fn start(&mut self, program: &Path, note: &dyn Fn(&str), watch: Watch) -> Result<()> {
        let (bytes, (input, output)) = (read_static(program)?, self.streams()?);
        let wanted = format!("{} {}\n", sha256::of(&bytes), bytes.len());
        self.await_node(&input, note, watch)?;
        loop {
            let line = read_marked_line(
                Timed { file: &input, patience: Duration::MAX, watch },
                &mut String::new(),
            )?;
            match line.split_once(' ').unwrap_or((&line, "")) {
                ("job", facts) => {
                    let (id, node) =
                        facts.split_once(' ').context("Slurm did not name the job and its node")?;
                    (self.id, self.node) = (Some(id.into()), node.into());
                    // Only in answer, or the node's next line would wait for TCP's acknowledgement.
                    let _ = (&output).write_all(wanted.as_bytes());
                }
                ("copy", machine) => {
                    check_machine(&self.node, machine)?;
                    Timed { file: &output, patience: Duration::MAX, watch }.write_all(&bytes)?;
                }
                ("stop", why) => bail!("can't start DAGO on {}: {why}", self.node),
                _ if line == READY => return Ok(()),
                _ => bail!(
                    "the dago-run beside this dago is of another release ({line}); install both anew"
                ),
            }
        }
    }

    fn await_node(&mut self, input: &File, note: &dyn Fn(&str), watch: Watch) -> Result<()> {
        let (mut pause, mut asked, mut told) = (PAUSES[0], Instant::now(), String::new());
        while !wait::ready(input, PollFlags::IN, Duration::from_millis(100))? {
            watch()?;
            if asked.elapsed() < pause || self.id().is_none() {
                continue;
            }
            (pause, asked) = ((pause * 2).min(PAUSES[1]), Instant::now());
            let answer = self.ask("%T %P %r", queue::PATIENCE).unwrap_or_default();
            let facts = answer.strip_prefix("PENDING ").and_then(|rest| rest.split_once(' '));
            if let Some((partitions, reason)) =
                facts.filter(|(_, why)| *why != told && *why != "None")
            {
                // Of several partitions, the reason is that of one.
                let is_final = !partitions.contains(',') && !self.has_time_min;
                let is_too_long =
                    reason == "PartitionTimeLimit" || reason.contains("MaxWallDuration");
                ensure!(
                    !(is_final && is_too_long),
                    "the job would never start ({reason}); it asks for two minutes more than --wall-time, or for srun's --time if you give one, so lower that"
                );
                note(&format!("Slurm job {} is pending: {reason}", self.id().unwrap_or_default()));
                told = reason.into();
            }
        }
        Ok(())
    }

    /// Its output and its input.
    pub fn streams(&self) -> io::Result<(File, File)> {
        let (input, output) = self.streams.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        Ok((input.try_clone()?, output.try_clone()?))
    }

    /// The same, for a caller who ends the job by closing its input.
    pub fn take_streams(&mut self) -> io::Result<(File, File)> {
        Ok(self.streams.take().ok_or(io::ErrorKind::BrokenPipe)?)
    }

    fn words(&self) -> Vec<String> {
        self.words.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn id(&mut self) -> Option<String> {
        let queued = |line: &String| {
            Some(line.split_once("job ")?.1.split_once(" queued and waiting")?.0.to_owned())
        };
        self.id = self.id.take().or_else(|| self.words().iter().find_map(queued));
        self.id.clone()
    }

    fn ask(&mut self, format: &str, patience: Duration) -> Option<String> {
        queue::ask(&self.id()?, format, patience)
    }

    /// For the output from [`Self::streams`], once the job has started.
    pub fn watched(&self, file: File) -> Output {
        Output { file, id: self.id.clone().unwrap_or_default() }
    }

    /// Lets the job end by itself, and returns whether it has.
    pub fn finish(&mut self) -> bool {
        // Its output stays open, so that `srun` meets no broken pipe.
        let input = self.streams.take().map(|(input, _)| input);
        let has_ended = self.await_srun();
        drop(input);
        if has_ended {
            self.listener.take().map(JoinHandle::join);
        }
        has_ended
    }

    fn await_srun(&mut self) -> bool {
        if matches!(self.srun.try_wait(), Ok(None))
            && let Ok(process) = pidfd_open(Pid::from_child(&self.srun), PidfdFlags::empty())
        {
            let _ = wait::ready(process, PollFlags::IN, GRACE);
        }
        !matches!(self.srun.try_wait(), Ok(None))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if matches!(self.srun.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&self.srun), Signal::TERM);
            if !self.await_srun() {
                let _ = (self.srun.kill(), self.srun.wait());
            }
        }
    }
}
