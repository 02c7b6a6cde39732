//! Requests that Ctrl-C can end, answers of bounded size, and new tries after a passing failure.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::ops::Deref;
use std::pin::pin;
use std::time::{Duration, SystemTime};
use std::{fmt, iter};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use dago_common::text::say;
use dago_common::units::Span;
use dago_common::wait::{sleep, until_interrupted};
use dago_image::oci;
use reqwest::header::AUTHORIZATION;
use reqwest::redirect::Policy;
use reqwest::{Client, Request, RequestBuilder, Response, Url};
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::resolver::{LOOPBACK, Resolver};
use crate::tls;

/// The longest silence of a server, and the longest pause that it may ask for.
const PATIENCE: Duration = Duration::from_secs(60);
/// How often a wait looks for Ctrl-C.
const BEAT: Duration = Duration::from_millis(100);
const MAX_REDIRECTS: u32 = 10;
const TRIES: u32 = 5;
/// Each later pause is twice as long.
const FIRST_PAUSE: Duration = Duration::from_millis(500);

pub struct Http {
    pub client: Client,
    runtime: Runtime,
    /// Until a server has answered, one that can't be reached is taken for a wrong address.
    has_answer: Cell<bool>,
}

impl Http {
    /// `registry` is a host, with its port if it has one.
    pub fn new(registry: &str) -> Result<Self> {
        let builder = Client::builder()
            .redirect(Policy::none())
            .dns_resolver(Resolver)
            .resolve_to_addrs("localhost", &LOOPBACK)
            .connect_timeout(PATIENCE)
            .read_timeout(PATIENCE);
        let builder = builder.user_agent(concat!("dago/", env!("CARGO_PKG_VERSION")));
        let builder = if is_loopback(registry) { builder.no_proxy() } else { builder };
        let client = tls::configure(builder, registry)?.build();
        Ok(Self {
            client: client.context("can't set up TLS; install the package ca-certificates")?,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            has_answer: Cell::new(false),
        })
    }

    /// An answer that asks for another try is a [`Transient`] error. Any other is the caller's.
    pub fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = self.follow(&request.build()?)?;
        if !matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504) {
            return Ok(response);
        }
        let pause = retry_after(header(&response, "retry-after"));
        bail!(Transient { why: self.describe(response), pause })
    }

    /// Follows redirects itself, since the library gives the login back at a second one.
    fn follow(&self, first: &Request) -> Result<Response> {
        let mut url = first.url().clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = first.try_clone().context("the request can't be repeated")?;
            *request.url_mut() = url.clone();
            if url.origin() != first.url().origin() {
                request.headers_mut().remove(AUTHORIZATION);
            }
            let response = self.wait(&url, async { self.client.execute(request).await })?;
            self.has_answer.set(true);
            // A body holds a login too.
            let is_moved = response.status().is_redirection() && first.body().is_none();
            match url.join(header(&response, "location")) {
                Ok(next) if is_moved => url = next,
                _ => return Ok(response),
            }
        }
        let server = first.url().authority();
        bail!("{server} redirects over {MAX_REDIRECTS} times; ask who runs the registry")
    }

    /// The next piece of the body.
    pub fn piece(
        &self,
        response: &mut Response,
    ) -> Result<Option<impl Deref<Target = [u8]> + use<>>> {
        self.wait(&response.url().clone(), response.chunk())
    }

    /// The whole body, which is meant to be JSON.
    pub fn json(&self, mut response: Response) -> Result<Vec<u8>> {
        oci::check_length(response.content_length().unwrap_or(0))?;
        let mut body = Vec::new();
        while let Some(piece) = self.piece(&mut response)? {
            body.extend_from_slice(&piece);
            oci::check_length(body.len() as u64)?;
        }
        let is_cut = serde_json::from_slice::<IgnoredAny>(&body).is_err_and(|why| why.is_eof());
        ensure!(!is_cut, Transient::cut_short(&response));
        Ok(body)
    }

    /// Who answered with what status, and with what reason if it gives one.
    pub fn describe(&self, response: Response) -> String {
        let status = format!("{} answered {}", response.url().authority(), response.status());
        let body = self.json(response).unwrap_or_default();
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let reasons = [&body["errors"][0]["message"], &body["details"], &body["error"]];
        match reasons.into_iter().find_map(Value::as_str) {
            Some(reason) => format!("{status}: {reason:.300}"),
            None => status,
        }
    }

    fn wait<T>(&self, url: &Url, work: impl Future<Output = reqwest::Result<T>>) -> Result<T> {
        let mut work = pin!(work);
        loop {
            until_interrupted()?;
            let turn = async { tokio::time::timeout(BEAT, &mut work).await };
            if let Ok(outcome) = self.runtime.block_on(turn) {
                return outcome.map_err(|failure| self.explain(url, failure));
            }
        }
    }

    /// Names only the server, since the rest of an address may hold a secret.
    fn explain(&self, url: &Url, failure: reqwest::Error) -> Error {
        let server = url.authority();
        let root = causes(&failure).last().map(ToString::to_string).unwrap_or_default();
        if let Some(tls) = causes(&failure).find_map(|cause| cause.downcast_ref()) {
            return tls::explain(server, tls);
        }
        let is_cut =
            causes(&failure).filter_map(|cause| cause.downcast_ref()).any(|io: &io::Error| {
                matches!(io.kind(), ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof)
            });
        let is_absent = (failure.is_connect() || failure.is_timeout()) && !is_cut;
        if failure.is_builder() {
            anyhow!(
                "the registry points to {server}, and not by HTTP: {root}; ask who runs the registry"
            )
        } else if is_absent && !self.has_answer.get() {
            anyhow!("can't reach {server}: {root}; check the name, the network and HTTPS_PROXY")
        } else {
            let why = format!("the connection to {server} failed: {root}");
            Transient { why, pause: None }.into()
        }
    }
}

/// With those that an I/O error wraps, which its `source` passes over.
fn causes(failure: &reqwest::Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    iter::successors(Some(failure as &(dyn std::error::Error + 'static)), |cause| {
        match cause.downcast_ref().and_then(io::Error::get_ref) {
            Some(inner) => Some(inner),
            None => cause.source(),
        }
    })
}

/// Empty if there is none.
pub fn header<'a>(response: &'a Response, name: &str) -> &'a str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// The header has either seconds or a date.
fn retry_after(text: &str) -> Option<Duration> {
    let until = |date: SystemTime| date.duration_since(SystemTime::now()).unwrap_or_default();
    let until_date = || Some(until(httpdate::parse_http_date(text).ok()?).as_secs() + 1);
    text.parse().ok().or_else(until_date).map(Duration::from_secs)
}

/// `host` may have a port.
pub fn is_loopback(host: &str) -> bool {
    let name = host.rsplit_once(':').map_or(host, |(name, _)| name);
    name.eq_ignore_ascii_case("localhost")
        || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// A failure that another try may not meet.
#[derive(Debug)]
pub struct Transient {
    why: String,
    /// What the server has asked for.
    pause: Option<Duration>,
}

impl Transient {
    pub fn cut_short(response: &Response) -> Self {
        let why = format!("the answer of {} is cut short", response.url().authority());
        Self { why, pause: None }
    }
}

impl fmt::Display for Transient {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.why.fmt(out)
    }
}

impl std::error::Error for Transient {}

/// The tries at one thing.
#[derive(Default)]
pub struct Retries {
    failures: Cell<u32>,
    furthest: Cell<u64>,
}

impl Retries {
    /// A try that gets further than any before it starts the count anew.
    pub fn note_progress(&self, bytes: u64) {
        if bytes > self.furthest.get() {
            self.furthest.set(bytes);
            self.failures.set(0);
        }
    }

    /// Repeats `attempt` while it fails with a [`Transient`] error. What it returns is never one.
    pub fn run<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            let Transient { why, pause } = match attempt() {
                Ok(done) => return Ok(done),
                Err(error) => error.downcast()?,
            };
            let failures = self.failures.replace(self.failures.get() + 1);
            let pause = Span(pause.unwrap_or(FIRST_PAUSE * (1 << failures)));
            ensure!(pause.0 <= PATIENCE, "{why}; pull again in {pause}, as it asks");
            ensure!(failures + 1 < TRIES, "{why}; that was try {TRIES}, so pull again later");
            say(format_args!("{why}; trying again in {pause}"));
            sleep(pause.0, &mut until_interrupted)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_counts_as_loopback() {
        assert!(["localhost", "localhost:5000", "127.0.0.2:5000"].into_iter().all(is_loopback));
        let others = ["localhost.example.org", "127.0.0.1.example.org:80", "192.0.2.1:5000"];
        assert!(!others.into_iter().any(is_loopback));
    }

    #[test]
    fn a_pause_is_asked_for_in_seconds_or_by_a_date() {
        assert_eq!(retry_after("7"), Some(Duration::from_secs(7)));
        assert_eq!(retry_after("Thu, 01 Jan 2015 00:00:00 GMT"), Some(Duration::from_secs(1)));
        assert!(retry_after("Fri, 31 Dec 9999 00:00:00 GMT") > Some(PATIENCE));
        assert_eq!(retry_after("soon"), None);
    }
}
