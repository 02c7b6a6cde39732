//! What an agent can ask on its socket. docs/languages.md has the protocol.
//!
//! PID 1 and the supervisor each parse the agent's own bytes, with this one parser.

use anyhow::{Context, Result, bail, ensure};

use crate::data::{self, Value};

/// The longest host, time or address.
const MAX_FIELD: usize = 320;
const MAX_REQUIREMENTS: usize = 1000;
const MAX_ARGUMENTS: usize = 10_000;
const UNKNOWN: &str = "unknown request, or the wrong number of fields";

#[derive(Debug, PartialEq)]
pub enum Request<'a> {
    Home(HomeRequest<'a>),
    Go {
        host: &'a str,
        wait: Option<&'a str>,
    },
    Mail {
        address: Option<&'a str>,
    },
    Seal(&'a [u8]),
    Attach(&'a str),
    WhyDenied,
    Query,
    /// Names, each with the value that it must have.
    Require(Vec<[&'a str; 2]>),
    GetVar(&'a str),
    SetVar {
        name: &'a str,
        value: &'a str,
        expected: Option<&'a str>,
    },
    Service(ServiceCall<'a>),
    Unwind(Unwind<'a>),
    Send(Child<'a>),
}

/// One that touches only the agent's own files, so that PID 1 carries it out.
#[derive(Debug, PartialEq)]
pub enum HomeRequest<'a> {
    SetData(&'a str, Value),
    GetData(&'a str),
    AddResult(&'a [u8]),
}

#[derive(Debug, PartialEq)]
pub struct ServiceCall<'a> {
    pub name: &'a str,
    pub arguments: Vec<&'a [u8]>,
    pub input: &'a [u8],
    /// All of it as it was written, by which a repeat is known.
    pub text: &'a [u8],
}

/// A field that is empty has its usual value.
#[derive(Debug, PartialEq)]
pub struct Unwind<'a> {
    pub language: &'a str,
    pub authmethod: &'a str,
    pub authkey: &'a str,
    pub cryptmethod: &'a str,
    pub cryptkey: &'a str,
    pub armour: &'a [u8],
}

#[derive(Debug, PartialEq)]
pub struct Child<'a> {
    pub to: &'a str,
    pub method: &'a str,
    pub wait: Option<&'a str>,
    /// How many agents it may send in turn.
    pub children: u32,
    /// Its file's name, whose ending tells a script's language.
    pub name: &'a str,
    /// An archive or a script.
    pub bytes: &'a [u8],
}

impl<'a> Request<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        ensure!(bytes.len() <= data::MAX_BYTES, "a request may be 16MiB at most");
        let (verb, rest) = match bytes.iter().position(|&byte| byte == 0) {
            Some(end) => (&bytes[..end], Some(&bytes[end + 1..])),
            None => (bytes, None),
        };
        match (verb, rest) {
            (b"result", Some(bytes)) => Ok(Self::Home(HomeRequest::AddResult(bytes))),
            (b"seal", bytes) => Ok(Self::Seal(bytes.unwrap_or_default())),
            (b"service", Some(text)) => ServiceCall::parse(text).map(Self::Service),
            (b"unwind", Some(fields)) => Unwind::parse(fields).map(Self::Unwind),
            (b"agent_send", Some(fields)) => Child::parse(fields).map(Self::Send),
            _ => {
                let fields = bytes.splitn(data::MAX_STRINGS + 3, |&byte| byte == 0);
                Self::from_fields(&fields.collect::<Vec<_>>())
            }
        }
    }

    /// Those with no payload, in which each NUL ends a field.
    fn from_fields(fields: &[&'a [u8]]) -> Result<Self> {
        let set = |name, value| anyhow::Ok(Self::Home(HomeRequest::SetData(text(name)?, value)));
        Ok(match *fields {
            [b"setdata", name, value] => set(name, Value::Text(value.to_vec()))?,
            [b"setarray", name, ref items @ ..] => {
                set(name, Value::Array(items.iter().map(|item| item.to_vec()).collect()))?
            }
            [b"getdata", name] => Self::Home(HomeRequest::GetData(text(name).unwrap_or_default())),
            [b"go", host] => Self::Go { host: short(host)?, wait: None },
            [b"go", host, time] => Self::Go { host: short(host)?, wait: Some(short(time)?) },
            [b"mail_result"] => Self::Mail { address: None },
            [b"mail_result", to] => Self::Mail { address: Some(short(to)?) },
            [b"attach", name] => Self::Attach(text(name)?),
            [b"why_denied"] => Self::WhyDenied,
            [b"query"] => Self::Query,
            [b"require", ref fields @ ..] => {
                let (pairs, []) = fields.as_chunks() else { bail!("each name needs a value") };
                ensure!(
                    pairs.len() <= MAX_REQUIREMENTS,
                    "it takes {MAX_REQUIREMENTS} pairs at most"
                );
                let pairs = pairs.iter().map(|[name, value]| Ok([text(name)?, text(value)?]));
                Self::Require(pairs.collect::<Result<_>>()?)
            }
            [b"getvar", name] => Self::GetVar(text(name)?),
            [b"setvar", name, value, ref old @ ..] if old.len() <= 1 => {
                let expected = old.first().map(|old| text(old)).transpose()?;
                Self::SetVar { name: text(name)?, value: text(value)?, expected }
            }
            _ => bail!(UNKNOWN),
        })
    }
}

impl<'a> HomeRequest<'a> {
    /// The agent's command, and the variable that it is about.
    pub fn describe(&self) -> (&'static str, Option<&'a str>) {
        match *self {
            Self::SetData(name, _) => ("setdata", Some(name)),
            Self::GetData(name) => ("getdata", Some(name)),
            Self::AddResult(_) => ("result", None),
        }
    }
}

impl<'a> ServiceCall<'a> {
    fn parse(text: &'a [u8]) -> Result<Self> {
        let ([name, count], rest) = leading(text)?;
        let count = count.parse().ok().filter(|&count| count <= MAX_ARGUMENTS);
        let count: usize =
            count.with_context(|| format!("a command takes {MAX_ARGUMENTS} arguments at most"))?;
        let mut arguments: Vec<&[u8]> = rest.splitn(count + 1, |&byte| byte == 0).collect();
        let input = if arguments.len() > count { arguments.remove(count) } else { &[] };
        Ok(Self { name, arguments, input, text })
    }
}

impl<'a> Unwind<'a> {
    fn parse(fields: &'a [u8]) -> Result<Self> {
        let ([language, authmethod, authkey, cryptmethod, cryptkey], armour) = leading(fields)?;
        Ok(Self { language, authmethod, authkey, cryptmethod, cryptkey, armour })
    }
}

impl<'a> Child<'a> {
    fn parse(fields: &'a [u8]) -> Result<Self> {
        let ([to, method, wait, children, name], bytes) = leading(fields)?;
        let children = if children.is_empty() { Ok(0) } else { children.parse() };
        let children = children.ok().context("children must be a count")?;
        let wait = Some(short(wait.as_bytes())?).filter(|wait| !wait.is_empty());
        Ok(Self { to: short(to.as_bytes())?, method, wait, children, name, bytes })
    }
}

/// `+` and the body, or `-` and the reason.
pub fn encode_answer(outcome: Result<Vec<u8>>) -> Vec<u8> {
    match outcome {
        Ok(body) => [b"+", &body[..]].concat(),
        Err(why) => format!("-{:.2000}", format!("{why:#}")).into(),
    }
}

/// The first `N` fields as text, and all that follows them.
fn leading<const N: usize>(bytes: &[u8]) -> Result<([&str; N], &[u8])> {
    let (mut pieces, mut fields) = (bytes.splitn(N + 1, |&byte| byte == 0), [""; N]);
    for field in &mut fields {
        *field = text(pieces.next().context("too few fields")?)?;
    }
    Ok((fields, pieces.next().unwrap_or_default()))
}

fn text(field: &[u8]) -> Result<&str> {
    str::from_utf8(field).context("a field is not UTF-8")
}

fn short(field: &[u8]) -> Result<&str> {
    ensure!(field.len() <= MAX_FIELD, "an argument is over {MAX_FIELD} bytes long");
    text(field)
}

#[cfg(test)]
mod tests;
