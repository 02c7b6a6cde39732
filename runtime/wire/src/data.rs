//! `agent.data`: shell assignments of literal strings and arrays. It is parsed, never run.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

/// The most that `agent.data` may hold.
pub const MAX_BYTES: usize = 16 << 20;
/// The most strings in it, counting each item of an array.
pub const MAX_STRINGS: usize = 500_000;

/// Names that change how a shell or the loader behaves, or whose value bash evaluates.
const STEERING_NAMES: &str = "_ CDPATH DIRSTACK ENV EPOCHREALTIME EPOCHSECONDS EUID EXECIGNORE \
    FUNCNAME FUNCNEST GCONV_PATH GLIBC_TUNABLES GLOBIGNORE GLOBSORT GROUPS HISTCMD HISTFILE \
    HISTFILESIZE HISTSIZE HOME IFS LANG LINENO LOCPATH LOGNAME MAILCHECK MAILPATH NLSPATH OLDPWD \
    OPTERR OPTIND PATH PIPESTATUS POSIXLY_CORRECT PPID PROMPT_COMMAND PS0 PS1 PS2 PS3 PS4 PWD \
    RANDOM SECONDS SHELL SHELLOPTS SHLVL SRANDOM TEXTDOMAIN TEXTDOMAINDIR TIMEFORMAT TMOUT TMPDIR \
    UID USER";
const STEERING_PREFIXES: [&str; 4] = ["BASH", "LD_", "LC_", "DAGO_"];
const BARE_CR: &str = "a line ends in CR alone; save the file with LF or CRLF";

#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Text(Vec<u8>),
    Array(Vec<Vec<u8>>),
}

impl Value {
    pub fn items(&self) -> &[Vec<u8>] {
        match self {
            Self::Text(text) => std::slice::from_ref(text),
            Self::Array(items) => items,
        }
    }

    /// How many of [`MAX_STRINGS`] it takes.
    pub fn strings(&self) -> usize {
        self.items().len().max(1)
    }

    /// Its line in the file. Control bytes are escaped, so no change of line ends can alter it.
    pub fn assignment_to(&self, name: &str) -> String {
        let words = self.items().iter().map(|item| quote(item)).collect::<Vec<_>>().join(" ");
        match self {
            Self::Text(_) => format!("{name}={words}\n"),
            Self::Array(_) => format!("{name}=({words})\n"),
        }
    }
}

/// An agent's variables.
#[derive(Debug, Default, PartialEq)]
pub struct Data(BTreeMap<String, Value>);

impl Data {
    pub fn parse(text: &[u8]) -> Result<Self> {
        ensure!(text.len() <= MAX_BYTES, "agent.data is over 16MiB; keep bulk in other files");
        ensure!(!text.contains(&0), "agent.data holds a NUL byte; save it as UTF-8");
        let text = crate::unix_text(text);
        let mut parser = Parser { text: &text, at: 0, strings: 0 };
        parser.assignments().with_context(|| {
            let line = 1 + text[..parser.at].iter().filter(|&&byte| byte == b'\n').count();
            format!("agent.data, line {line}")
        })
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.0.iter()
    }

    pub fn set(&mut self, name: &str, value: Value) -> Result<()> {
        ensure!(
            name.starts_with(|first: char| !first.is_ascii_digit()) && name.bytes().all(in_name),
            "{name:?} is not a variable name; use letters, digits and _, and no digit first"
        );
        ensure!(
            !STEERING_NAMES.split(' ').any(|steering| steering == name)
                && !STEERING_PREFIXES.iter().any(|prefix| name.starts_with(prefix)),
            "{name} steers the shell, so it can't be state; use another name"
        );
        ensure!(!value.items().iter().any(|item| item.contains(&0)), "{name} holds a NUL byte");
        self.0.insert(name.to_owned(), value);
        Ok(())
    }

    pub fn strings(&self) -> usize {
        self.0.values().map(Value::strings).sum()
    }

    /// The file's text.
    pub fn render(&self) -> Result<String> {
        let text = String::from_iter(self.0.iter().map(|(name, value)| value.assignment_to(name)));
        ensure!(
            text.len() <= MAX_BYTES && self.strings() <= MAX_STRINGS,
            "agent.data would be over 16MiB or {MAX_STRINGS} strings; keep bulk in other files"
        );
        Ok(text)
    }
}

fn in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

fn quote(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) if !text.contains(char::is_control) => {
            format!("'{}'", text.replace('\'', r"'\''"))
        }
        _ => format!("$'{}'", bytes.escape_ascii()),
    }
}

struct Parser<'a> {
    text: &'a [u8],
    at: usize,
    strings: usize,
}

impl Parser<'_> {
    fn assignments(&mut self) -> Result<Data> {
        let mut data = Data::default();
        while self.skip_space(b" \t\n;").is_some() {
            ensure!(self.peek() != Some(b'\r'), BARE_CR);
            let name = String::from_utf8_lossy(self.take(usize::MAX, in_name)).into_owned();
            ensure!(self.eat(b"="), "expected NAME=VALUE, with no space around the =");
            let value = if self.eat(b"(") { self.array()? } else { Value::Text(self.word()?) };
            data.set(&name, value)?;
        }
        Ok(data)
    }

    fn array(&mut self) -> Result<Value> {
        let mut items = Vec::new();
        while self.skip_space(b" \t\n").context("a ( is not closed")? != b')' {
            ensure!(!matches!(self.peek(), Some(b';' | b'[')), "an array holds only plain items");
            items.push(self.word()?);
        }
        self.at += 1;
        if items.is_empty() {
            self.count_string()?;
        }
        Ok(Value::Array(items))
    }

    fn count_string(&mut self) -> Result<()> {
        self.strings += 1;
        ensure!(self.strings <= MAX_STRINGS, "over {MAX_STRINGS} strings; keep bulk in files");
        Ok(())
    }

    fn word(&mut self) -> Result<Vec<u8>> {
        self.count_string()?;
        let mut word = Vec::new();
        while self.peek().is_some_and(|byte| !b" \t\n;)".contains(&byte)) {
            match self.next('\\')? {
                b'\'' => {
                    word.extend(self.take(usize::MAX, |byte| byte != b'\''));
                    self.next('\'')?;
                }
                b'\r' => bail!(BARE_CR),
                b'"' => self.double_quoted(&mut word)?,
                b'$' if self.eat(b"'") => self.escaped(&mut word)?,
                b'\\' if self.eat(b"\n") => {}
                b'\\' => word.push(self.next('\\')?),
                byte @ (b'$' | b'`' | b'(' | b'<' | b'>' | b'|' | b'&') => bail!(not_literal(byte)),
                byte => word.push(byte),
            }
        }
        Ok(word)
    }

    fn double_quoted(&mut self, word: &mut Vec<u8>) -> Result<()> {
        loop {
            match self.next('"')? {
                b'"' => return Ok(()),
                b'\\' if self.eat(b"\n") => {}
                b'\\' if matches!(self.peek(), Some(b'$' | b'`' | b'"' | b'\\')) => {
                    word.push(self.next('"')?);
                }
                b'$' if matches!(self.peek(), Some(b'"' | b' ')) => word.push(b'$'),
                byte @ (b'$' | b'`') => bail!(not_literal(byte)),
                byte => word.push(byte),
            }
        }
    }

    /// The inside of `$'…'`.
    fn escaped(&mut self, word: &mut Vec<u8>) -> Result<()> {
        loop {
            let byte = match self.next('\'')? {
                b'\'' => return Ok(()),
                b'\\' if self.eat(b"x") => self.number(16, 2)?,
                b'\\' if matches!(self.peek(), Some(b'0'..=b'7')) => self.number(8, 3)?,
                b'\\' => match self.next('\'')? {
                    b'a' => 7,
                    b'b' => 8,
                    b't' => b'\t',
                    b'n' => b'\n',
                    b'v' => 11,
                    b'f' => 12,
                    b'r' => b'\r',
                    b'e' | b'E' => 27,
                    byte @ (b'\\' | b'\'' | b'"') => byte,
                    byte => bail!("\\{} is not a known escape; use \\xHH", byte.escape_ascii()),
                },
                byte => byte,
            };
            word.push(byte);
        }
    }

    fn number(&mut self, radix: u32, most_digits: usize) -> Result<u8> {
        let digits = self.take(most_digits, |byte| char::from(byte).is_digit(radix));
        u8::from_str_radix(str::from_utf8(digits)?, radix).context("an escape is not a byte")
    }

    /// Passes over `space` and comments, and returns the byte after them.
    fn skip_space(&mut self, space: &[u8]) -> Option<u8> {
        loop {
            self.take(usize::MAX, |byte| space.contains(&byte));
            if self.eat(b"#") {
                self.take(usize::MAX, |byte| byte != b'\n' && byte != b'\r');
            } else if !self.eat(b"\\\n") {
                return self.peek();
            }
        }
    }

    fn take(&mut self, most: usize, wanted: impl Fn(u8) -> bool) -> &[u8] {
        let start = self.at;
        self.at += self.text[start..].iter().take(most).take_while(|&&byte| wanted(byte)).count();
        &self.text[start..self.at]
    }

    fn eat(&mut self, expected: &[u8]) -> bool {
        let found = self.text[self.at..].starts_with(expected);
        self.at += if found { expected.len() } else { 0 };
        found
    }

    fn peek(&self) -> Option<u8> {
        self.text.get(self.at).copied()
    }

    fn next(&mut self, open: char) -> Result<u8> {
        let byte = self.peek().with_context(|| format!("the file ends after an open {open}"))?;
        self.at += 1;
        Ok(byte)
    }
}

fn not_literal(byte: u8) -> String {
    format!("{} is shell code, and state is never run; put the value in '…'", char::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(value: &str) -> Value {
        Value::Text(value.into())
    }

    #[test]
    fn assignments_read_as_a_shell_reads_them() {
        let file = "\u{feff}#!/bin/bash\r\n\r\nn=3 # count\r\nto=\" \"; e=\n\
                    list=(a 'b c' # first\n  \"d\\$\" \\\n e\\ f) \nraw=$'\\t\\x41\\101'x#y\n";
        let data = Data::parse(file.as_bytes()).unwrap();
        assert_eq!(data.get("n"), Some(&text("3")));
        assert_eq!(data.get("to"), Some(&text(" ")));
        assert_eq!(data.get("e"), Some(&text("")));
        assert_eq!(data.get("raw"), Some(&text("\tAAx#y")));
        let list = ["a", "b c", "d$", "e f"].map(Vec::from).to_vec();
        assert_eq!(data.get("list"), Some(&Value::Array(list)));
    }

    #[test]
    fn code_and_steering_names_are_refused_by_line() {
        let lines = [
            "a=$(id)",
            "a=\"`id`\"",
            "a=$b",
            "a=1 id",
            "a=1|id",
            "a=(<(id))",
            "a = 1",
            "a='open",
            "a=(1",
            "a=1)",
            "a=([0]=x)",
            "a=(;)",
            "PATH=.",
            "LD_PRELOAD=x",
            "RANDOM=1",
            "1a=2",
            "=3",
            "a=$'\\0'",
        ];
        for line in lines {
            let error = Data::parse(format!("ok=1\n{line}").as_bytes()).unwrap_err();
            assert_eq!(error.to_string(), "agent.data, line 2", "{line}");
        }
    }

    #[test]
    fn every_byte_survives_rendering() {
        let mut data = Data::default();
        data.set("all", Value::Text((1..=255).collect())).unwrap();
        data.set("list", Value::Array(vec!["it's é".into(), "\r\n".into(), vec![]])).unwrap();
        data.set("none", Value::Array(vec![])).unwrap();
        assert_eq!(Data::parse(data.render().unwrap().as_bytes()).unwrap(), data);
    }
}
