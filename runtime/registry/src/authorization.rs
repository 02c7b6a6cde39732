//! Meets a registry's challenge: with the login itself, or with a token from the server it names.

use std::cell::{OnceCell, RefCell};

use anyhow::{Context, Error, Result, anyhow, bail};
use dago_common::text::say;
use dago_image::oci;
use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::header::WWW_AUTHENTICATE;
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;

use crate::Reference;
use crate::credentials::{self, Login};
use crate::http::{self, Http, Retries};

pub struct Authorization<'a> {
    reference: &'a Reference,
    /// With the place that it came from. It is looked for at the first challenge.
    login: OnceCell<Option<(Login, String)>>,
    proof: RefCell<Proof>,
}

/// What each request carries.
enum Proof {
    Nothing,
    Password { user: String, password: String },
    Token(String),
}

/// A token server's answer.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Grant {
    token: String,
    access_token: String,
}

impl<'a> Authorization<'a> {
    pub fn new(reference: &'a Reference) -> Self {
        Self { reference, login: OnceCell::new(), proof: RefCell::new(Proof::Nothing) }
    }

    fn login(&self) -> Option<&Login> {
        let found = self.login.get_or_init(|| credentials::find(self.reference));
        found.as_ref().map(|(login, _)| login)
    }

    pub fn add_to(&self, request: RequestBuilder) -> RequestBuilder {
        match &*self.proof.borrow() {
            Proof::Nothing => request,
            Proof::Password { user, password } => request.basic_auth(user, Some(password)),
            Proof::Token(token) => request.bearer_auth(token),
        }
    }

    /// Meets the challenge in `response`, and returns whether there was one that it could meet.
    /// That of a server to which `registry` has redirected does not count.
    pub fn renew(&self, http: &Http, registry: &Url, response: &Response) -> Result<bool> {
        if response.url().origin() != registry.origin() {
            return Ok(false);
        }
        let headers = response.headers().get_all(WWW_AUTHENTICATE);
        let texts = headers.iter().filter_map(|header| header.to_str().ok());
        let challenges: Vec<_> = texts.flat_map(ChallengeParser::new).flatten().collect();
        let offered =
            |scheme| challenges.iter().find(|one| one.scheme.eq_ignore_ascii_case(scheme));
        let proof = if let Some(challenge) = offered("bearer") {
            Proof::Token(self.token(http, registry, challenge)?)
        } else if let Some(Login::Password { user, password }) =
            offered("basic").and_then(|_| self.login())
        {
            Proof::Password { user: user.clone(), password: password.clone() }
        } else {
            return Ok(false);
        };
        self.proof.replace(proof);
        Ok(true)
    }

    fn token(&self, http: &Http, registry: &Url, challenge: &ChallengeRef) -> Result<String> {
        if let Some(Login::AccessToken(token)) = self.login() {
            return Ok(token.clone());
        }
        let parameter = |name| {
            let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let server: Url = (parameter("realm").and_then(|realm| realm.parse().ok()))
            .context("the registry names no token server; ask who runs it")?;
        let is_private = |url: &Url| url.scheme() == "https" || http::is_loopback(url.authority());
        if self.login().is_some() && is_private(registry) && !is_private(&server) {
            say(format_args!("the registry has its logins sent to {server:.200}, without TLS"));
        }
        let service = parameter("service");
        let ask = || {
            let response = http.send(self.token_request(http, &server, service.as_deref()))?;
            match response.status() {
                status if status.is_success() => http.json(response).map(Ok),
                // OAuth refuses an expired refresh token as a bad request.
                StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::BAD_REQUEST => {
                    Ok(Err(self.refusal(&http.describe(response))))
                }
                _ => bail!("{}; ask who runs the registry", http.describe(response)),
            }
        };
        let failed = || format!("the registry's token server, {}, fails", server.authority());
        let answer = Retries::default().run(ask).with_context(failed)??;
        let Grant { token, access_token } = oci::from_json(&answer).unwrap_or_default();
        let token = [token, access_token].into_iter().find(|token| !token.is_empty());
        token.context("its answer has no token; ask who runs the registry").with_context(failed)
    }

    fn token_request(&self, http: &Http, server: &Url, service: Option<&str>) -> RequestBuilder {
        let scope = format!("repository:{}:pull", self.reference.repository());
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(service.map(|service| ("service", service)));
        match self.login() {
            Some(Login::RefreshToken(token)) => {
                fields.extend([("grant_type", "refresh_token"), ("refresh_token", token)]);
                fields.push(("client_id", "dago"));
                http.client.post(server.clone()).form(&fields)
            }
            Some(Login::Password { user, password }) => {
                fields.push(("account", user));
                http.client.get(server.clone()).query(&fields).basic_auth(user, Some(password))
            }
            _ => http.client.get(server.clone()).query(&fields),
        }
    }

    /// `answer` describes the server's.
    pub fn refusal(&self, answer: &str) -> Error {
        let host = self.reference.registry();
        let who = match self.login.get().and_then(Option::as_ref) {
            Some((Login::Password { user, .. }, place)) => {
                format!("the login of {user} from {place}")
            }
            Some((_, place)) => format!("the token from {place}"),
            None => "a pull without a login".into(),
        };
        anyhow!(
            "{host} refuses {who} ({answer}); check the image's name, and run `docker login {host}` \
             or `podman login {host}`"
        )
    }
}
