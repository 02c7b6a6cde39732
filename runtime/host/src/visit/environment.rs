//! The variables that a jail's program starts with.

use std::collections::BTreeMap;

use crate::admission::Admission;
use crate::spool::Record;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// By these, programs find the roots to trust.
const FOR_CERTIFICATES: [&str; 7] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
];

pub(super) fn environment(admission: &Admission, record: &Record) -> Vec<(String, String)> {
    let Admission { terms, plan, image, .. } = admission;
    let own = |path| plan.jail.own(path);
    let account = dago_common::lookup::account().filter(|_| plan.jail.has_accounts_rights());
    let user = account.map_or(if terms.root { "root" } else { "agent" }, |user| &user.name);
    let defaults = [("USER", user), ("LOGNAME", user), ("LANG", "C.UTF-8"), ("PATH", PATH)];
    let mut variables: BTreeMap<&str, String> =
        defaults.map(|(name, value)| (name, value.into())).into();
    variables.insert("HOME", own(dago_wire::HOME));
    if terms.observe {
        // With `PROC_ROOT`, `ss` reads /proc/net and does not ask the jail's own network.
        variables.extend([
            ("TMPDIR", own("/tmp")),
            ("DAGO_ROOT", own("")),
            ("PROC_ROOT", "/proc".into()),
        ]);
    }
    // OpenMP and the BLAS libraries would start a thread for each of the machine's CPUs.
    // `nproc` goes by it too, which an observer asks about the machine.
    variables
        .extend((!terms.observe).then(|| ("OMP_NUM_THREADS", plan.jail.cpu_count().to_string())));
    if terms.root {
        // The system is the jail's own, and nobody is there to answer a package's questions.
        let quiet = [
            ("PIP_BREAK_SYSTEM_PACKAGES", "1"),
            ("PIP_ROOT_USER_ACTION", "ignore"),
            ("DEBIAN_FRONTEND", "noninteractive"),
        ];
        variables.extend(quiet.map(|(name, value)| (name, value.into())));
    }
    // An image's own user is not the agent.
    let of_image = image.iter().flat_map(|image| &image.record.origin.env);
    let of_image = of_image.filter(|(name, _)| {
        !name.starts_with("DAGO_") && !["HOME", "USER", "LOGNAME"].contains(&name.as_str())
    });
    variables
        .extend(of_image.chain(&terms.env.0).map(|(name, value)| (name.as_str(), value.clone())));
    variables.extend(
        admission.stand_ins.iter().map(|(name, stand_in)| (name.as_str(), stand_in.clone())),
    );
    for name in FOR_CERTIFICATES
        .into_iter()
        .filter(|name| !terms.secrets.is_empty() && !terms.env.0.contains_key(*name))
    {
        variables.insert(name, own(dago_wire::CERTIFICATES));
    }
    variables.extend([
        ("DAGO_HOST", plan.jail.hostname.clone()),
        ("DAGO_IMAGE", terms.image.to_string()),
        ("DAGO_ID", record.envelope.id().to_string()),
        ("DAGO_HOP", record.envelope.hop.to_string()),
        ("DAGO_ATTEMPT", record.attempts.to_string()),
    ]);
    // A plain command has no use for them, and `go` would hide the compiler of that name.
    if record.envelope.command.is_empty() {
        let ours = own(if plan.jail.is_sandbox { dago_wire::GRANTED } else { dago_wire::BIN });
        variables.entry("PATH").and_modify(|path| *path = format!("{ours}:{path}"));
    }
    variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}
