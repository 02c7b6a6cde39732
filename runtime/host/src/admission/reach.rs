//! A jail's network: its ports and patterns, the host's proxy, and the values of its secrets.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use dago_common::grants::{Profile, Secret};
use dago_common::random::random_hex;
use dago_jail::Reach;
use dago_jail::net::Proxy;
use dago_rules::Terms;
use dago_wire::tls::{Server, Setup};

use crate::Host;

const MAX_VALUE: usize = 16 << 10;

/// Returns each secret's variable too, with the stand-in that it gets.
pub(super) fn of(host: &Host, terms: &Terms) -> Result<(Reach, Vec<(String, String)>)> {
    let (patterns, ports) = terms.ports.iter().cloned().partition(|port| terms.is_guarded(port));
    let has_resolver = !terms.seccomp.contains(&Profile::Strict);
    let mut reach = Reach {
        ports,
        patterns,
        networks: terms.networks.clone(),
        has_resolver,
        ..Reach::default()
    };
    ensure!(
        has_resolver || reach.patterns.is_empty(),
        "a name that only a pattern allows takes DNS, which the seccomp profile strict denies"
    );
    if terms.ports.iter().any(|port| !port.is_local()) {
        reach.proxy = proxy(host, reach.patterns.is_empty())?;
    }
    let roots = host.config.ca_file.as_ref().map(|file| host.home.config.join(file));
    let roots = roots.or_else(|| std::path::absolute(variable(&["SSL_CERT_FILE"])?).ok());
    let (mut servers, mut stand_ins) = (Vec::<Server>::new(), BTreeMap::new());
    for secret in &terms.secrets {
        let index =
            reach.secret_ports.iter().position(|port| *port == secret.server).unwrap_or_else(
                || {
                    reach.secret_ports.push(secret.server.clone());
                    servers.push(Server { host: secret.host().into(), secrets: Vec::new() });
                    servers.len() - 1
                },
            );
        let stand_in = stand_ins
            .entry(secret.name.clone())
            .or_insert_with(|| format!("dago-secret-{}", random_hex()));
        servers[index].secrets.push((stand_in.clone(), value(host, terms, secret)?));
    }
    Ok((Reach { secrets: Setup { servers, roots }, ..reach }, Vec::from_iter(stand_ins)))
}

/// The first of `names` that is set. A host's workers have none.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.trim().is_empty()))
}

/// Ports that are allowed by their names can do without a proxy that is set for other programs.
fn proxy(host: &Host, is_optional: bool) -> Result<Option<Proxy>> {
    let exceptions = host
        .config
        .no_proxy
        .clone()
        .or_else(|| variable(&["NO_PROXY", "no_proxy"]))
        .unwrap_or_default();
    match (&host.config.proxy, variable(&["HTTPS_PROXY", "https_proxy"])) {
        (Some(url), _) if url.is_empty() => Ok(None),
        (Some(url), _) => Proxy::parse(url, &exceptions).map(Some).context("`proxy` in host.toml"),
        (None, Some(url)) if is_optional => Ok(Proxy::parse(&url, &exceptions).ok()),
        (None, url) => {
            url.map(|url| Proxy::parse(&url, &exceptions).context("HTTPS_PROXY")).transpose()
        }
    }
}

fn value(host: &Host, terms: &Terms, secret: &Secret) -> Result<String> {
    let name = &secret.name;
    let file = terms.tier.secrets.get(name).and_then(|stored| stored.file.as_ref());
    let text = match (host.secret_values.0.get(name), file) {
        (Some(given), _) => given.clone(),
        (None, Some(file)) => std::fs::read_to_string(host.home.config.join(file))
            .with_context(|| format!("can't read the file of the secret {name}; the host's owner has to mend `secrets`"))?,
        (None, None) => anyhow::bail!("{name} is not set here; --secret takes its value from DAGO's own environment"),
    };
    let value = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        !value.is_empty() && value.len() <= MAX_VALUE && !value.contains(char::is_control),
        "the value of the secret {name} must be one line of up to 16 KiB, since it goes into a header"
    );
    ensure!(
        !value.eq_ignore_ascii_case(secret.host()),
        "write {name}=HOST with the name of its server, and not its value"
    );
    Ok(value.into())
}
