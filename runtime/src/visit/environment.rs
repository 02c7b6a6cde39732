//! The variables that a jail's program starts with.

use std::collections::BTreeMap;

use super::Job;
use crate::policy::Plan;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(super) fn environment(plan: &Plan, job: &Job) -> Vec<String> {
    let defaults = [
        ("HOME", dago_wire::HOME),
        ("USER", "agent"),
        ("LOGNAME", "agent"),
        ("LANG", "C.UTF-8"),
        ("PATH", PATH),
    ];
    let mut variables: BTreeMap<&str, String> =
        defaults.map(|(name, value)| (name, value.into())).into();
    // OpenMP and the BLAS libraries would start a thread for each of the machine's CPUs.
    variables.insert("OMP_NUM_THREADS", plan.jail.cpu_count().to_string());
    // An image's own user is not the agent.
    let of_image = plan.jail.image.iter().flat_map(|image| &image.record.origin.env);
    let of_image = of_image.filter(|(name, _)| {
        !name.starts_with("DAGO_") && !["HOME", "USER", "LOGNAME"].contains(&name.as_str())
    });
    variables.extend(of_image.chain(&plan.env).map(|(name, value)| (name.as_str(), value.clone())));
    variables.extend([
        ("DAGO_HOST", plan.jail.hostname.clone()),
        ("DAGO_IMAGE", plan.jail.image_name().to_string()),
        ("DAGO_ID", job.envelope.id().to_string()),
        ("DAGO_HOP", job.envelope.hop.to_string()),
        ("DAGO_ATTEMPT", job.attempt.to_string()),
    ]);
    // A plain command has no use for them, and `go` would hide the compiler of that name.
    if job.envelope.command.is_empty() {
        variables.entry("PATH").and_modify(|path| *path = format!("{}:{path}", dago_wire::BIN));
    }
    variables.iter().map(|(name, value)| format!("{name}={value}")).collect()
}
