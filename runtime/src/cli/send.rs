//! `dago send`.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek};
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use dago_agent::inventory::Baseline;
use dago_agent::signed::Signed;
use dago_agent::{Header, Id, Metadata, Report, Requests};
use dago_archive::source::Source;
use dago_common::text::say;
use dago_common::units::{Span, Time};
use dago_common::wait::{Timed, Watch, until_interrupted};
use dago_host::journey::arrival::Replayed;
use dago_host::journey::handover::{self, Offered, Outgoing, Settled};
use dago_host::journey::protocol::{self, Reply, Request};
use dago_sys::signals;
use dago_transport::{Client, Destination, SshKeygen};

use super::bootstrap::{self, Program};
use super::notebook::Notebook;
use super::options::Work;
use super::origin::{End, MAX_ARCHIVE, Origin};
use super::progress::Progress;
use super::screen::Screen;
use super::signing::Signing;
use super::{fanout, print, show};

#[derive(clap::Args)]
#[command(override_usage = "dago send [OPTIONS] HOST AGENT\n       \
                            dago send [OPTIONS] HOST -- COMMAND...\n       \
                            dago send [OPTIONS] --each HOSTS_FILE (AGENT | -- COMMAND...)")]
#[command(
    args_override_self = true,
    after_help = "Limits and grants are requests: a host refuses what goes beyond its tier. With \
                  --bootstrap they are yours to choose, as in a local run."
)]
pub struct Arguments {
    /// Where to send it: a name from ~/.ssh/config, or [USER@]HOST[:PORT]
    host: Option<String>,

    /// Print the ID and return; `dago wait ID` comes back to it
    #[arg(long, short, conflicts_with_all = ["rm", "out", "save", "report"])]
    pub detach: bool,

    /// Leave nothing on the hosts, once the result is here
    #[arg(long)]
    pub rm: bool,

    /// For a shell login with no DAGO: copy dago-run into its cache once, and make a local run there
    #[arg(long, conflicts_with_all = ["detach", "rm", "expires"])]
    pub bootstrap: bool,

    /// Send it to every host in this file, one a line; --out then keeps a folder for each
    #[arg(long, value_name = "HOSTS_FILE", conflicts_with_all = ["save", "report"])]
    each: Option<PathBuf>,

    /// With --each: how many hosts to work on at once
    #[arg(long, short, value_name = "COUNT", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub jobs: u16,

    /// With --each: print the table as JSON, and nothing else
    #[arg(long, requires = "each")]
    pub json: bool,

    /// How long a host may take to answer
    #[arg(long, value_name = "TIME", default_value = "10s")]
    connect_timeout: Span,

    #[command(flatten)]
    pub work: Work,

    #[command(flatten)]
    signing: Signing,

    /// Don't sign it
    #[arg(long, help_heading = "Signing")]
    unsigned: bool,
}

/// What is sent, packed once.
pub struct Shipment<'a> {
    pub arguments: &'a Arguments,
    pub notebook: &'a Notebook,
    archive: File,
    signature: Signature,
    /// For `--bootstrap`.
    program: Option<Program>,
}

enum Signature {
    None,
    /// It came with the archive.
    Made(Box<Signed<Header>>),
    /// Each journey gets one of its own.
    Due(Baseline),
}

/// A journey that its host may or may not have taken.
#[derive(Debug)]
pub struct Unsettled(pub Id);

impl std::fmt::Display for Unsettled {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "it is not known whether the host took it; `dago status {}` will tell", self.0)
    }
}

/// For a wait that was cut short by `error`.
pub fn way_back(error: &anyhow::Error, id: &Id) -> anyhow::Error {
    anyhow::anyhow!(
        "{error:#}. The journey goes on: `dago wait {id}` comes back to it, and `dago kill {id}` ends it"
    )
}

pub fn main(mut arguments: Arguments, mut notebook: Notebook) -> Result<u8> {
    notebook.client.connect_timeout = arguments.connect_timeout.0;
    if let Some(file) = arguments.each.clone() {
        // With no host to name, the one word that is given is the agent.
        ensure!(arguments.work.agent.is_none(), "with --each, name only the agent, and no host");
        arguments.work.agent = arguments.host.take().map(PathBuf::from);
        let hosts = fanout::read_hosts(&file)?;
        notebook.client.may_ask = false;
        return fanout::send(&Shipment::pack(&arguments, &notebook)?, &hosts);
    }
    let host: Destination =
        arguments.host.as_ref().context("name a host, or give --each HOSTS_FILE")?.parse()?;
    let shipment = Shipment::pack(&arguments, &notebook)?;
    let work = &arguments.work;
    let is_labelled = work.command.is_empty() && !work.quiet;
    let refused = |why: &anyhow::Error| {
        drop(work.results.write_report(&Report::refusal(None, &host.to_string(), why)))
    };
    if let Some(program) = shipment.program() {
        let mut screen = match is_labelled {
            true => Screen::among_many(host.to_string(), false),
            false => Screen::plain(work.quiet),
        };
        let end = shipment.bootstrap(program, &host, &mut screen).inspect_err(refused)?;
        end.deliver(&work.results, Some(&shipment.archive()?))?;
        return Ok(show::ending(&end, work.quiet));
    }
    let mut progress = Progress::new(work.quiet);
    let handed = shipment.hand_in(&host, &mut |sent, size| progress.show(sent, size));
    progress.clear();
    let id = handed.inspect_err(refused)?;
    if arguments.detach {
        return Ok(print(format!("{id}\n")).map(|()| 0)?);
    }

    let mut screen = if is_labelled {
        Screen::labelled()
    } else {
        Screen::plain(work.quiet || !work.command.is_empty())
    };
    screen.note(format_args!("journey {id}"));
    let end = shipment.wait(&host, &id, &mut screen)?;
    end.deliver(&work.results, Some(&shipment.archive()?))?;
    let status = show::ending(&end, work.quiet);
    shipment.clean_up(&host, &id).map(|()| status)
}

impl<'a> Shipment<'a> {
    fn pack(arguments: &'a Arguments, notebook: &'a Notebook) -> Result<Self> {
        let work = &arguments.work;
        ensure!(
            work.agent.is_some() == work.command.is_empty(),
            "name an agent, or give -- COMMAND"
        );
        work.results.prepare()?;
        let program = arguments.bootstrap.then(Program::beside_us).transpose()?;
        let stdin = (!work.command.is_empty() && !io::stdin().is_terminal())
            .then(read_stdin)
            .transpose()?;
        let archive = tempfile::tempfile().context("can't make a temporary file")?;
        Source { stdin: stdin.as_ref(), ..work.source() }.pack(&archive, MAX_ARCHIVE)?;
        let metadata = work.command.is_empty().then(|| Metadata::of(&archive)).transpose()?;
        // A local run needs no signature, and finds one that came with the archive by itself.
        let signature = match metadata
            .as_ref()
            .filter(|_| !arguments.bootstrap)
            .map(|_| Signed::detach(&archive))
            .transpose()?
            .flatten()
        {
            _ if arguments.unsigned || arguments.bootstrap => Signature::None,
            Some(header) => {
                ensure!(
                    arguments.each.is_none() && work.flags.requests() == Requests::default(),
                    "a signed archive is one journey, with its options as they were signed; send the agent as it was before `pack --sign`"
                );
                Signature::Made(header.into())
            }
            None => Signature::Due(Baseline::new(
                &archive,
                &metadata.unwrap_or_default().manifest.state,
            )?),
        };
        signals::catch_interrupts();
        Ok(Self { arguments, notebook, archive, signature, program })
    }

    /// Unless --key names another, it is signed with the key that logs in at `host`.
    fn header(&self, host: &Destination) -> Result<Option<Signed<Header>>> {
        let baseline = match &self.signature {
            Signature::None => return Ok(None),
            Signature::Made(header) => return Ok(Some(*header.clone())),
            Signature::Due(baseline) => baseline.clone(),
        };
        let (Arguments { signing, work, .. }, client) = (self.arguments, &self.notebook.client);
        let signer = match &signing.choice.key {
            Some(file) => SshKeygen::with_file(file)?,
            None => {
                let Reply::Key { key } = protocol::ask(client, host, &Request::Key)? else {
                    bail!(protocol::out_of_turn(host))
                };
                SshKeygen::find(client, host, Some(key))
                    .context("can't sign it; --unsigned sends it as it is")?
            }
        };
        signing
            .header(self.notebook, &signer, baseline, (&work.command, &work.flags.requests()))
            .map(Some)
    }

    /// With a position of its own, for one thread.
    pub fn archive(&self) -> io::Result<File> {
        File::open(format!("/proc/self/fd/{}", self.archive.as_raw_fd()))
    }

    pub fn program(&self) -> Option<&Program> {
        self.program.as_ref()
    }

    /// Makes a local run at `host`, with a copy of `program`.
    pub fn bootstrap(
        &self,
        program: &Program,
        host: &Destination,
        screen: &mut Screen,
    ) -> Result<End> {
        let (client, work) = (&self.notebook.client, &self.arguments.work);
        bootstrap::run((client, host), program, (work, &self.archive()?), screen)?
            .unsealed(&self.notebook.home)
    }

    /// Starts a journey at `host`. `progress` hears how many bytes of how many have gone.
    pub fn hand_in(&self, host: &Destination, progress: &mut dyn FnMut(u64, u64)) -> Result<Id> {
        let (client, archive) = (&self.notebook.client, self.archive()?);
        let mut envelope = self.arguments.work.envelope("");
        envelope.requests = self.arguments.work.flags.requests();
        let header = self.header(host);
        until_interrupted().context("nothing was sent")?;
        header?.into_iter().for_each(|header| envelope.adopt(header));
        let mut outgoing =
            Outgoing { envelope: &envelope, archive: &archive, output: None, committed: None };
        let size = archive.metadata()?.len();
        let watch = &mut || {
            progress((&archive).stream_position()?, size);
            until_interrupted()
        };
        let offered =
            handover::briefly(watch, |watch| handover::offer(client, host, &outgoing, watch));
        until_interrupted().context("nothing was sent")?;
        let (link, id, host_id) = match offered? {
            Offered::Ready { link, id, host_id } => (link, id, host_id),
            Offered::Settled(_) => bail!(Replayed(envelope.id())),
        };
        // Only the ID ties what comes back to what was signed.
        ensure!(
            envelope.header.is_none() || id == envelope.id(),
            "{host} took the agent for another journey"
        );
        self.notebook.add(&id, host, &envelope.name)?;
        outgoing.committed = Some((&host_id, Time::now()));
        let settled =
            handover::commit(link, watch).or_else(|_| repeat(client, host, &outgoing, watch));
        match settled.with_context(|| Unsettled(id.clone()))? {
            Settled::Have { .. } => Ok(id),
            Settled::Never(why) => {
                self.notebook.forget(&id);
                bail!(why)
            }
        }
    }

    fn origin(&self, host: &Destination) -> Origin {
        Origin::There(self.notebook.client.clone(), host.clone())
    }

    pub fn wait(&self, host: &Destination, id: &Id, screen: &mut Screen) -> Result<End> {
        let with_files = self.arguments.work.results.wants_files();
        let end = self.origin(host).wait(id.as_str(), screen, with_files);
        self.notebook.receive(id, end.map_err(|error| way_back(&error, id))?)
    }

    /// Carries out `--rm`.
    pub fn clean_up(&self, host: &Destination, id: &Id) -> Result<()> {
        if self.arguments.rm {
            self.origin(host)
                .remove(id.as_str())
                .with_context(|| format!("--rm failed; try `dago rm {id}` later"))?;
            self.notebook.forget(id);
        }
        Ok(())
    }
}

fn repeat(
    client: &Client,
    host: &Destination,
    outgoing: &Outgoing,
    watch: Watch,
) -> Result<Settled, dago_transport::Fault> {
    handover::briefly(watch, |watch| handover::repeat(client, host, outgoing, watch))
}

/// All of it, since the command may wait in a queue, or run again after a crash.
fn read_stdin() -> Result<File> {
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut copy, mut hint) =
        (tempfile::tempfile()?, Some(Instant::now() + Duration::from_secs(3)));
    let watch = &mut || {
        if hint.take_if(|due| Instant::now() > *due).is_some() {
            say(
                "reading standard input to its end, to send it along; add </dev/null if there is none",
            );
        }
        Ok(())
    };
    io::copy(
        &mut Timed { file: &stdin, patience: Duration::MAX, watch }.take(MAX_ARCHIVE.0 + 1),
        &mut copy,
    )?;
    copy.rewind()?;
    Ok(copy)
}
