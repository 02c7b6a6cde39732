//! Packing what is to be sent, and starting its journey.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use dago_agent::inventory::Baseline;
use dago_agent::signed::Signed;
use dago_agent::{Envelope, Header, Id, Metadata, Requests};
use dago_archive::source::Source;
use dago_common::grants::SecretValues;
use dago_common::units::Time;
use dago_common::wait::until_interrupted;
use dago_host::journey::arrival::Replayed;
use dago_host::journey::handover::{self, Offered, Outgoing, Settled};
use dago_transport::bootstrap::Program;
use dago_transport::{Client, Destination, IdleLink};
use dago_wire::sandbox::Slurm;

use crate::sent::Sent;
use crate::signing::Signing;
use crate::{Finished, Journeys, MAX_ARCHIVE, Observer, Sender, bootstrap, temporary_file};

/// Ansible's word. Hosts take no variable from a sender that starts with `DAGO_`.
const NAME_VARIABLE: &str = "INVENTORY_HOSTNAME";

/// What is to run, apart from its files.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Job {
    pub name: String,
    /// Empty for an agent.
    pub command: Vec<String>,
    pub requests: Requests,
    /// Whether to leave out DAGO's own words.
    pub quiet: bool,
    /// Whether a bootstrap's own run says which protections it lacks.
    pub warns: bool,
    /// Whether the home's files are to come back, and not only an agent's result.
    pub wants_files: bool,
    /// Only a bootstrap has any. A host takes its own from its tier.
    #[serde(default)]
    pub secret_values: SecretValues,
    /// The account's tier that a bootstrap's or a Slurm job's run goes by, if not the default.
    pub tier: Option<String>,
    /// With it, the machine that takes the job hands it on to a node.
    pub slurm: Option<Slurm>,
}

impl Job {
    pub(crate) fn envelope(&self, owner: &str) -> Envelope {
        let mut envelope = Envelope::new(owner, &self.name);
        envelope.command = self.command.clone();
        envelope
    }
}

/// How a job gets to where it runs.
pub enum Route<'a> {
    /// As a journey, to a DAGO host.
    Journey {
        /// `None` sends it unsigned.
        signing: Option<Signing<'a>>,
        /// Whether it goes to more than one.
        to_many: bool,
    },
    /// As a local run of this program, on an account with a shell.
    Bootstrap(Program),
}

/// A job with its files, packed once for any number of hosts.
#[derive(Clone)]
pub struct Packed<'a> {
    sender: &'a Sender,
    job: Job,
    archive: Arc<File>,
    signature: Arc<Signature<'a>>,
    program: Option<Arc<Program>>,
    /// Asking for the key, sending, waiting and removing take one SSH session.
    idle: Arc<IdleLink>,
}

enum Signature<'a> {
    None,
    /// It came with the archive.
    Made(Box<Signed<Header>>),
    /// Each journey gets one of its own.
    Due(Signing<'a>, Baseline),
}

/// A journey that its host may or may not have taken.
#[derive(Debug)]
pub struct Unsettled(pub Id);

impl std::fmt::Display for Unsettled {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "it is not known whether the host took it; `dago status {}` will tell", self.0)
    }
}

impl<'a> Packed<'a> {
    pub fn new(sender: &'a Sender, job: Job, source: &Source, route: Route<'a>) -> Result<Self> {
        let archive = Arc::new(temporary_file()?);
        source.pack(&archive, MAX_ARCHIVE)?;
        let metadata = job.command.is_empty().then(|| Metadata::of(&archive)).transpose()?;
        let (signing, to_many) = match route {
            Route::Journey { signing, to_many } => (signing, to_many),
            // A local run needs no signature, and finds one that came with the archive by itself.
            Route::Bootstrap(program) => {
                let (signature, program) = (Signature::None.into(), Some(program.into()));
                return Ok(Self { sender, job, archive, signature, program, idle: Arc::default() });
            }
        };
        let header = if metadata.is_some() { Signed::detach(&archive)? } else { None };
        let signature = match (signing, header) {
            (None, _) => Signature::None,
            (Some(_), Some(header)) => {
                ensure!(
                    !to_many && job.requests == Requests::default(),
                    "a signed archive is one journey, with its options as they were signed; send the agent as it was before `pack --sign`"
                );
                Signature::Made(header.into())
            }
            (Some(signing), None) => {
                let state = metadata.unwrap_or_default().manifest.state;
                Signature::Due(signing, Baseline::new(&archive, &state)?)
            }
        };
        Ok(Self {
            sender,
            job,
            archive,
            signature: signature.into(),
            program: None,
            idle: Arc::default(),
        })
    }

    /// For the host that a list calls `name`.
    pub(crate) fn named(&self, name: &str) -> Self {
        let mut own = Self { idle: Arc::default(), ..self.clone() };
        own.job.requests.env.0.entry(NAME_VARIABLE.into()).or_insert(name.into());
        own
    }

    fn client(&self) -> Client {
        self.sender.client.sharing(&self.idle)
    }

    fn at(&self, host: &Destination) -> Journeys {
        Journeys::Remote(self.client(), host.clone())
    }

    /// Keeps no connection to `host` warm.
    pub(crate) fn release(&self, host: &Destination) {
        self.sender.client.release(host);
    }

    fn header(&self, host: &Destination) -> Result<Option<Signed<Header>>> {
        let (signing, baseline) = match &*self.signature {
            Signature::None => return Ok(None),
            Signature::Made(header) => return Ok(Some(*header.clone())),
            Signature::Due(signing, baseline) => (signing, baseline.clone()),
        };
        let (signer, job) = (signing.signer_for(&self.client(), host)?, &self.job);
        signing.header(self.sender, &signer, baseline, (&job.command, &job.requests)).map(Some)
    }

    /// With a position of its own, for one thread.
    pub fn archive(&self) -> io::Result<File> {
        File::open(format!("/proc/self/fd/{}", self.archive.as_raw_fd()))
    }

    pub fn program(&self) -> Option<&Program> {
        self.program.as_deref()
    }

    /// Makes a local run at `host`, with a copy of `program`.
    pub fn bootstrap(
        &self,
        program: &Program,
        host: &Destination,
        observer: &mut dyn Observer,
    ) -> Result<Finished> {
        let Sender { client, home, .. } = self.sender;
        let link = program.start(client, host, |size| {
            observer.note(&format!("copying dago-run ({}) to {host}", size.rounded()))
        })?;
        bootstrap::run(link, home, self.job.clone(), &self.archive()?, observer)?
            .unsealed(home, observer)
    }

    /// Starts a journey at `host`. `progress` hears how many bytes of how many have gone.
    pub fn submit(&self, host: &Destination, progress: &mut dyn FnMut(u64, u64)) -> Result<Id> {
        let (client, archive) = (&self.client(), self.archive()?);
        let mut envelope = self.job.envelope("");
        envelope.requests = self.job.requests.clone();
        let header = self.header(host);
        until_interrupted().context("nothing was sent")?;
        header?.into_iter().for_each(|header| envelope.adopt(header));
        let mut outgoing = Outgoing {
            envelope: &envelope,
            archive: &archive,
            output: None,
            rest: None,
            committed: None,
        };
        let size = archive.metadata()?.len();
        let watch = &mut || {
            progress((&archive).stream_position()?, size);
            until_interrupted()
        };
        let offered = handover::briefly(client, watch, |watch| {
            handover::offer(client, host, &outgoing, watch)
        });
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
        let record = Sent {
            origin: host.clone(),
            ssh_config: client.config.clone(),
            name: envelope.name.clone(),
            sent: Time::now(),
            shown: Vec::new(),
        };
        self.sender.sent().store(&id, &record)?;
        outgoing.committed = Some((&host_id, Time::now()));
        let settled = handover::commit(link, watch).or_else(|_| {
            handover::briefly(client, watch, |watch| {
                handover::repeat(client, host, &outgoing, watch)
            })
        });
        match settled.with_context(|| Unsettled(id.clone()))? {
            Settled::Have { .. } => Ok(id),
            Settled::Never(why) => {
                self.sender.sent().forget(&id);
                bail!(why)
            }
        }
    }

    pub fn wait(
        &self,
        host: &Destination,
        id: &Id,
        observer: &mut dyn Observer,
    ) -> Result<Finished> {
        self.sender.wait(&self.at(host), id, observer, self.job.wants_files)
    }

    /// Leaves nothing of a finished journey on the hosts.
    pub fn remove(&self, host: &Destination, id: &Id) -> Result<()> {
        let removed = self.sender.remove(&self.at(host), id.as_str());
        removed.with_context(|| format!("--rm failed; try `dago rm {id}` later"))
    }
}
