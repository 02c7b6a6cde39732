//! `query` and `require`, as the Agent Tcl paper defines them.

/// The value of a command.
const DEFINED: &str = "defined";
/// Variables whose value is a list, of which a requirement names some.
const LISTS: [&str; 2] = ["cryptmethods", "authmethods"];

/// A variable or a command, as `query` shows it.
#[derive(Debug)]
pub struct Item {
    pub name: String,
    pub value: String,
    /// `G` or `L` for its scope, then `R`, `W` or `N` for what the agent may do.
    pub status: String,
    pub is_command: bool,
}

impl Item {
    pub fn variable(name: &str, value: impl ToString, status: &str) -> Self {
        Self {
            name: name.to_owned(),
            value: value.to_string(),
            status: status.to_owned(),
            is_command: false,
        }
    }

    pub fn command(name: &str) -> Self {
        Self { is_command: true, ..Self::variable(name, DEFINED, "GR") }
    }

    fn satisfies(&self, wanted: &str) -> bool {
        let number =
            |text: &str| text.trim().parse::<f64>().ok().filter(|number| number.is_finite());
        let is_listed =
            |one: &str| self.value.split(' ').any(|item| item.eq_ignore_ascii_case(one));
        match number(&self.value).zip(number(wanted)) {
            _ if self.is_command => wanted == "command",
            _ if LISTS.contains(&&*self.name) => wanted.split_whitespace().all(is_listed),
            Some((has, least)) => has >= least,
            None => self.value == wanted,
        }
    }
}

/// What the host has in place of `wanted`, unless that is met. `found` is the item of that name.
pub fn shortfall(found: Option<Item>, wanted: &str) -> Option<String> {
    match found.filter(|item| !item.status.ends_with('N')) {
        Some(item) => (!item.satisfies(wanted)).then_some(item.value),
        None => Some("undefined".to_owned()),
    }
}
