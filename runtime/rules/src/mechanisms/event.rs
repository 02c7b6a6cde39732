//! What happens, and how a mechanism names it.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

/// The events that are not granted commands.
pub mod names {
    pub const ATTACH: &str = "attach";
    pub const CONNECT: &str = "connect";
    pub const GO: &str = "go";
    pub const MAIL: &str = "mail";
    pub const AGENT_SEND: &str = "agent_send";
    pub const VAR_GET: &str = "var_get";
    pub const VAR_SET: &str = "var_set";
    pub const OUTPUT: &str = "output";
    pub const FILES: &str = "files";
    pub const EXIT: &str = "exit";
    /// The jail has refused something. It is over by the time that a mechanism hears of it.
    pub const DENIED: &str = "denied";
    pub const ALERT: &str = "alert";
    pub const CUT: &str = "cut";
    /// Starts the name of a system call.
    pub const SYS: &str = "sys:";
    /// Stands for all of [`WAYS_OUT`].
    pub const OUT: &str = "out";

    pub const WAYS_OUT: [&str; 8] = [CONNECT, GO, MAIL, AGENT_SEND, VAR_SET, OUTPUT, FILES, EXIT];
    /// Only mechanisms cause these.
    pub const ACTIONS: [&str; 2] = [ALERT, CUT];
    /// An agent's commands that work on its own home.
    pub const AT_HOME: [&str; 3] = ["setdata", "getdata", "result"];
    const OTHERS: [&str; 8] =
        [ATTACH, VAR_GET, DENIED, OUT, "seal", "query", "require", "unwind_agent"];

    /// These have no argument.
    pub(super) const BARE: [&str; 7] = [FILES, CUT, OUT, "result", "seal", "query", "unwind_agent"];
    /// Their argument arrives in lower case, since hosts and mail systems ignore case.
    pub(super) const CASELESS: [&str; 4] = [CONNECT, GO, MAIL, AGENT_SEND];

    pub fn is_built_in(name: &str) -> bool {
        name.starts_with(SYS)
            || [&WAYS_OUT[..], &ACTIONS, &AT_HOME, &OTHERS].iter().any(|set| set.contains(&name))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Event {
    pub name: String,
    pub arguments: Vec<String>,
}

impl Event {
    pub fn new<T: ToString>(name: &str, arguments: impl IntoIterator<Item = T>) -> Self {
        let arguments = arguments.into_iter().map(|argument| argument.to_string()).collect();
        Self { name: name.to_owned(), arguments }
    }

    pub fn bare(name: &str) -> Self {
        Self { name: name.to_owned(), arguments: Vec::new() }
    }

    /// The narrowest term that names it.
    pub(super) fn term(&self) -> Term {
        let first = self.arguments.first().filter(|_| !self.name.starts_with(names::SYS));
        Term { name: self.name.clone(), first: first.cloned() }
    }
}

/// A term, then any more arguments, in the words of a shell.
impl FromStr for Event {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let words = shlex::split(text).with_context(|| format!("{text:?} has an open quote"))?;
        let (term, rest) = words.split_first().context("an event needs a name")?;
        let Term { name, first } = term.parse()?;
        ensure!(name != names::OUT, "`out` stands for many events; name one of them");
        let arguments = first.iter().chain(rest).map(|word| as_it_arrives(&name, word)).collect();
        Ok(Self { name, arguments })
    }
}

impl fmt::Display for Event {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.name.fmt(out)?;
        self.arguments.iter().try_for_each(|argument| write!(out, " {argument}"))
    }
}

/// `NAME` is every event of that name, and `NAME:FIRST` those with that first argument.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term {
    pub name: String,
    pub first: Option<String>,
}

impl Term {
    /// What `text` stands for: one term, or many for `out`.
    pub(super) fn expand(text: &str) -> Result<Vec<Self>> {
        let term: Self = text.parse()?;
        if let Self { name, first: Some(first) } = &term {
            ensure!(!names::BARE.contains(&&**name), "`{name}` has no argument; remove :{first}");
            ensure!(
                !first.contains(['*', '?']),
                "{text} would match only those very letters; write {name}, and when = \"arg1 ~ \
                 '{first}'\""
            );
        }
        if term.name != names::OUT {
            return Ok(vec![term]);
        }
        Ok(names::WAYS_OUT.map(|name| Self { name: name.to_owned(), first: None }).into())
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        self.name == other.name && (self.first.is_none() || self.first == other.first)
    }

    pub(super) fn event(&self) -> Event {
        Event::new(&self.name, &self.first)
    }
}

impl FromStr for Term {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let call = text.strip_prefix(names::SYS);
        let (name, first) = match (call, text.split_once(':')) {
            (Some(call), _) => (call, None),
            (None, Some((name, first))) => (name, Some(first)),
            (None, None) => (text, None),
        };
        ensure!(
            dago_common::text::is_plain_name(name) && first != Some("") && text != "sys",
            "{text:?} is not an event; write NAME, NAME:ARGUMENT or sys:CALL"
        );
        let name = match (call, name) {
            (Some(_), _) => text,
            (None, "mail_result") => names::MAIL,
            (None, name) => name,
        };
        Ok(Self { name: name.to_owned(), first: first.map(|first| as_it_arrives(name, first)) })
    }
}

/// `argument` as an event of this `name` would have it.
pub(super) fn as_it_arrives(name: &str, argument: &str) -> String {
    if names::CASELESS.contains(&name) { argument.to_lowercase() } else { argument.to_owned() }
}

impl fmt::Display for Term {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.name.fmt(out)?;
        self.first.iter().try_for_each(|first| write!(out, ":{first}"))
    }
}

/// The index of the narrowest of `terms` that covers `term`.
pub(super) fn narrowest(terms: &[Term], term: &Term) -> Option<usize> {
    let exact = terms.iter().position(|one| one == term);
    exact.or_else(|| terms.iter().position(|one| one.covers(term)))
}
