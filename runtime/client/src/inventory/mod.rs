//! The hosts of `--each`: a plain list, or an inventory as Ansible reads it. docs/fleet.md says which
//! parts of that count.

mod ini;
mod limit;
mod names;
mod variables;
mod yaml;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dago_transport::Destination;

pub use self::names::fold;

const MAX_FILE: u64 = 16 << 20;
const MAX_HOSTS: usize = 100_000;
/// Of groups within groups.
const MAX_DEPTH: usize = 100;
const ALL: &str = "all";
const UNGROUPED: &str = "ungrouped";
const CONVERT: &str = "run `ansible-inventory -i SOURCE --list --yaml | dago send --each - …`";

/// One host to send to.
#[derive(Debug, Clone, PartialEq)]
pub struct Target {
    /// What the list calls it. It can be a folder's name.
    pub name: String,
    pub destination: Destination,
}

impl Target {
    /// As a line that [`Inventory::read`] takes for the same target.
    pub fn line(&self) -> String {
        let (name, login) = (&self.name, self.destination.login());
        let port = self.destination.port().map(|port| format!(" ansible_port={port}"));
        match *name == self.destination.to_string() {
            true => format!("{name}\n"),
            false => {
                let login = shlex::try_quote(&login).unwrap_or_default();
                format!("{name} ansible_host={login}{}\n", port.unwrap_or_default())
            }
        }
    }
}

impl From<Destination> for Target {
    fn from(destination: Destination) -> Self {
        Self { name: destination.to_string(), destination }
    }
}

/// Only those that start with `ansible_`.
type Variables = BTreeMap<String, String>;

#[derive(Default)]
struct Host {
    name: String,
    variables: Variables,
    groups: BTreeSet<String>,
    /// Only a plain list gives it outright.
    destination: Option<Destination>,
}

impl Host {
    /// In a plain list the port is part of the name, and to Ansible it is not.
    fn bare_name(&self) -> String {
        self.destination.as_ref().map_or(self.name.clone(), Destination::login)
    }
}

#[derive(Default)]
struct Group {
    hosts: Vec<usize>,
    children: Vec<String>,
    parents: BTreeSet<String>,
    variables: Variables,
    /// The longest way up to `all`.
    depth: usize,
}

#[derive(Default)]
pub struct Inventory {
    hosts: Vec<Host>,
    by_name: HashMap<String, usize>,
    groups: BTreeMap<String, Group>,
    /// The groups, as they were first named.
    order: Vec<String>,
    /// Where `group_vars` and `host_vars` may be.
    folder: Option<std::path::PathBuf>,
}

fn read_text(input: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    input.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE, "it is over 16MiB, too long for a list of hosts");
    ensure!(!bytes.contains(&0), "it has NUL bytes, as UTF-16 does; save it as UTF-8");
    // A comment may be in any encoding.
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

impl Inventory {
    /// `-` is standard input.
    pub fn read(path: &Path) -> Result<Self> {
        if path.as_os_str() == "-" {
            return read_text(io::stdin())
                .and_then(|text| Self::parse(&text, ""))
                .context("standard input");
        }
        let shown = path.display();
        ensure!(
            !path.is_dir(),
            "{shown} is a folder, which DAGO does not read as an inventory; name a file, or {CONVERT}"
        );
        let text = File::open(path).map_err(Into::into).and_then(read_text);
        let text = text.with_context(|| format!("can't read {shown}"))?;
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let inventory = Self::parse(&text, &extension).with_context(|| shown.to_string())?;
        let has_folders =
            |folder: &&Path| variables::FOLDERS.iter().any(|name| folder.join(name).is_dir());
        Ok(Self { folder: path.parent().filter(has_folders).map(Path::to_owned), ..inventory })
    }

    fn parse(text: &str, extension: &str) -> Result<Self> {
        ensure!(!text.starts_with("#!"), "DAGO runs no inventory script; {CONVERT}");
        ensure!(!text.starts_with("$ANSIBLE_VAULT"), "DAGO opens no vault; {CONVERT}");
        ensure!(extension != "toml", "DAGO reads no inventory in TOML; {CONVERT}");
        let mut inventory = Self::default();
        inventory.add_child(ALL, UNGROUPED);
        if ["yml", "yaml", "json"].contains(&extension) || yaml::looks_like(text) {
            yaml::read(text, &mut inventory)?;
        } else if let Some(list) = plain_list(text) {
            for destination in list {
                let index = inventory.add_host(&destination.to_string(), UNGROUPED)?;
                inventory.hosts[index].destination = Some(destination);
            }
        } else {
            ini::read(text, &mut inventory)?;
        }
        inventory.settle().map(|()| inventory)
    }

    fn group(&mut self, name: &str) -> &mut Group {
        if !self.groups.contains_key(name) {
            self.order.push(name.into());
        }
        self.groups.entry(name.into()).or_default()
    }

    fn add_child(&mut self, parent: &str, child: &str) {
        self.group(parent);
        if self.group(child).parents.insert(parent.into()) {
            self.group(parent).children.push(child.into());
        }
    }

    fn add_host(&mut self, name: &str, group: &str) -> Result<usize> {
        let index = *self.by_name.entry(name.into()).or_insert(self.hosts.len());
        if index == self.hosts.len() {
            ensure!(index < MAX_HOSTS, "it has over {MAX_HOSTS} hosts; split it");
            self.hosts.push(Host { name: name.into(), ..Host::default() });
        }
        if self.hosts[index].groups.insert(group.into()) {
            self.group(group).hosts.push(index);
        }
        Ok(index)
    }

    /// `pattern` may have ranges and a port.
    fn add_hosts(&mut self, pattern: &str, group: &str, variables: &Variables) -> Result<()> {
        let (names, port) = names::expand(pattern, MAX_HOSTS)?;
        for name in names {
            let (count, index) = (self.hosts.len(), self.add_host(&name, group)?);
            // As in Ansible, only where the host is first named.
            let port = port
                .filter(|_| index == count)
                .map(|port| ("ansible_port".into(), port.to_string()));
            self.hosts[index].variables.extend(port.into_iter().chain(variables.clone()));
        }
        Ok(())
    }

    /// Puts each host and group in `all`, and in `ungrouped` the hosts that are in no other.
    fn settle(&mut self) -> Result<()> {
        for name in self.order.clone().iter().filter(|name| *name != ALL) {
            if self.groups[name].parents.is_empty() {
                self.add_child(ALL, name);
            }
        }
        self.group(UNGROUPED).hosts.clear();
        for index in 0..self.hosts.len() {
            let groups = &mut self.hosts[index].groups;
            groups.retain(|name| name != UNGROUPED);
            if groups.iter().all(|name| name == ALL) {
                groups.insert(UNGROUPED.into());
                self.group(UNGROUPED).hosts.push(index);
            }
        }
        // Each group once all its parents have been, which never happens in a circle.
        let mut waiting = HashMap::<_, _>::from_iter(
            self.groups.iter().map(|(name, group)| (name.clone(), group.parents.len())),
        );
        let mut due = VecDeque::from_iter((waiting[ALL] == 0).then(|| ALL.to_owned()));
        while let Some(name) = due.pop_front() {
            waiting.remove(&name);
            let (depth, children) =
                (self.groups[&name].depth + 1, self.groups[&name].children.clone());
            ensure!(depth <= MAX_DEPTH, "its groups are nested over {MAX_DEPTH} deep");
            for child in children {
                self.group(&child).depth = depth.max(self.groups[&child].depth);
                waiting.entry(child.clone()).and_modify(|parents| *parents -= 1);
                due.extend((waiting[&child] == 0).then_some(child));
            }
        }
        match waiting.keys().min() {
            Some(name) => bail!("the group {name} is among its own children, or in one that is"),
            None => Ok(()),
        }
    }

    /// In Ansible's order: a group's own hosts, then its children's, a level at a time.
    fn hosts_of(&self, group: &str) -> Vec<usize> {
        let (mut due, mut seen) = (VecDeque::from([group]), BTreeSet::from([group]));
        let (mut hosts, mut has) = (Vec::new(), BTreeSet::new());
        while let Some(group) = due.pop_front().and_then(|name| self.groups.get(name)) {
            hosts.extend(group.hosts.iter().filter(|&&index| has.insert(index)));
            due.extend(
                group.children.iter().map(String::as_str).filter(|child| seen.insert(child)),
            );
        }
        hosts
    }

    /// Those that `limit` picks, in the list's order. `warnings` gets what was passed over.
    pub fn targets(
        &self,
        limit: Option<&str>,
        warnings: &mut BTreeSet<String>,
    ) -> Result<Vec<Target>> {
        let picked = limit.map_or_else(
            || Ok((0..self.hosts.len()).collect()),
            |limit| limit::pick(self, limit),
        )?;
        let mut resolver = variables::Resolver::new(self, warnings);
        let target = |index: usize| {
            let host = &self.hosts[index];
            let name = &host.name;
            ensure!(
                !name.starts_with(['.', '-'])
                    && !name.contains(|letter: char| letter == '/'
                        || letter.is_whitespace()
                        || letter.is_control()),
                "{name:?} can't be a host's name; give it a plain one"
            );
            let destination =
                resolver.destination(host).with_context(|| format!("the host {name}"))?;
            Ok(Target { name: name.clone(), destination })
        };
        picked.into_iter().map(target).collect()
    }
}

/// One host a line. Blank lines, `#` comments and repeats are passed over.
fn plain_list(text: &str) -> Option<Vec<Destination>> {
    let mut seen = BTreeSet::new();
    let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default().trim());
    let hosts = lines.filter(|host| !host.is_empty() && seen.insert(host.to_ascii_lowercase()));
    hosts.map(|host| host.parse().ok()).collect()
}
