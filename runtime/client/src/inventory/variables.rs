//! Where a host is, by its variables and those of its groups.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dago_transport::Destination;

use super::{ALL, Host, Inventory, Variables, read_text, yaml};

pub(super) const FOLDERS: [&str; 2] = ["group_vars", "host_vars"];
/// They change how Ansible logs in.
const LEFT_TO_SSH: &str = "ansible_ssh_common_args ansible_ssh_extra_args ansible_ssh_args ansible_ssh_executable \
    ansible_private_key_file ansible_ssh_private_key_file ansible_password ansible_ssh_pass ansible_ssh_password";

pub(super) struct Resolver<'a> {
    inventory: &'a Inventory,
    warnings: &'a mut BTreeSet<String>,
    of_groups: HashMap<&'a str, Variables>,
}

impl<'a> Resolver<'a> {
    pub fn new(inventory: &'a Inventory, warnings: &'a mut BTreeSet<String>) -> Self {
        Self { inventory, warnings, of_groups: HashMap::new() }
    }

    pub fn destination(&mut self, host: &'a Host) -> Result<Destination> {
        let all = self.variables(host)?;
        let get = |name: &str| {
            let mut names = [format!("ansible_ssh_{name}"), format!("ansible_{name}")].into_iter();
            let found = names
                .find_map(|name| Some((all.get(&name).filter(|value| !value.is_empty())?, name)));
            let Some((value, name)) = found else { return Ok(None) };
            ensure!(
                !["{{", "{%", "$ANSIBLE_VAULT"].iter().any(|mark| value.contains(mark)),
                "{name} is a template or in a vault, and DAGO opens neither; write its value out, or leave the host out with --limit"
            );
            Ok(Some(value.as_str()))
        };
        let connection = get("connection")?.unwrap_or("ssh");
        ensure!(
            ["ssh", "smart", "paramiko", "paramiko_ssh", "libssh"]
                .contains(&connection.rsplit('.').next().unwrap_or_default()),
            "ansible_connection={connection} is not supported, since DAGO goes by SSH; leave it out with --limit '!{}'",
            host.name
        );
        let unused = LEFT_TO_SSH.split_whitespace().filter(|name| all.contains_key(*name));
        self.warnings.extend(unused.map(|name| format!("the inventory's {name} is not supported and not used; set that in ssh's own configuration")));
        let is_yes =
            |value: &String| ["true", "yes", "on", "1"].contains(&&*value.to_ascii_lowercase());
        if all.get("ansible_become").is_some_and(is_yes) {
            self.warnings.insert("the inventory's ansible_become is not used; the command has the login's own rights".into());
        }

        let listed = host.destination.as_ref();
        let login = get("host")?.map_or_else(|| host.bare_name(), String::from);
        let (user, place) =
            login.rsplit_once('@').map_or((None, &*login), |(user, place)| (Some(user), place));
        let user = user.or(get("user")?).map(|user| format!("{user}@"));
        let port = listed
            .and_then(Destination::port)
            .map(|port| port.to_string())
            .or(get("port")?.map(String::from));
        let place = if place.contains(':') { format!("[{place}]") } else { place.into() };
        [user.unwrap_or_default(), place, port.map(|port| format!(":{port}")).unwrap_or_default()]
            .concat()
            .parse()
    }

    /// In Ansible's order, where the later wins.
    fn variables(&mut self, host: &'a Host) -> Result<Variables> {
        let groups = &self.inventory.groups;
        let (mut due, mut above) =
            (Vec::from_iter(host.groups.iter().map(String::as_str)), BTreeSet::from([ALL]));
        while let Some(name) = due.pop() {
            due.extend(
                above
                    .insert(name)
                    .then(|| &groups[name].parents)
                    .into_iter()
                    .flatten()
                    .map(String::as_str),
            );
        }
        let mut above = Vec::from_iter(above);
        above.sort_by_key(|&name| {
            let priority = groups[name].variables.get("ansible_group_priority");
            (groups[name].depth, priority.and_then(|number| number.parse().ok()).unwrap_or(1), name)
        });
        let mut all =
            Variables::from_iter(above.iter().flat_map(|&name| groups[name].variables.clone()));
        for name in above {
            if !self.of_groups.contains_key(name) {
                let stored = self.stored(FOLDERS[0], name)?;
                self.of_groups.insert(name, stored);
            }
            all.extend(self.of_groups[name].clone());
        }
        all.extend(host.variables.clone());
        all.extend(self.stored(FOLDERS[1], &host.bare_name())?);
        Ok(all)
    }

    fn stored(&mut self, folder: &str, name: &str) -> Result<Variables> {
        let Some(beside) = &self.inventory.folder else { return Ok(Variables::new()) };
        let places = ["", ".yml", ".yaml", ".json"]
            .map(|end| beside.join(folder).join(format!("{name}{end}")));
        let mut all = Variables::new();
        for file in places
            .into_iter()
            .find(|place| place.exists())
            .map(|place| files(&place, 0))
            .unwrap_or_default()
        {
            let shown = file.display();
            let text = File::open(&file).map_err(Into::into).and_then(read_text);
            let text = text.with_context(|| format!("can't read {shown}"))?;
            if text.starts_with("$ANSIBLE_VAULT") {
                self.warnings.insert(format!("{shown} is a vault, which DAGO does not open; a host, user or port in it is not used"));
                continue;
            }
            all.extend(yaml::read_variables(&text).with_context(|| shown.to_string())?);
        }
        Ok(all)
    }
}

/// `place` itself, or the files of variables below it, by name.
fn files(place: &Path, depth: usize) -> Vec<PathBuf> {
    let Some(entries) = fs::read_dir(place).ok().filter(|_| depth < 8) else {
        return vec![place.into()];
    };
    let counts = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_yaml = path
            .extension()
            .is_none_or(|end| ["yml", "yaml", "json"].iter().any(|one| end == *one));
        is_yaml && !name.starts_with('.') && !name.ends_with('~')
    };
    let found = BTreeSet::from_iter(entries.flatten().map(|entry| entry.path()).filter(counts));
    found.iter().flat_map(|path| files(path, depth + 1)).collect()
}
