//! The environment of work that nobody watches, which must not depend on who happened to start it.

use std::collections::BTreeMap;
use std::ffi::OsString;

const PATH: &str =
    "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin:/run/current-system/sw/bin";
/// By these, ssh finds a person's keys, tickets and proxy programs.
const FOR_SSH: [&str; 3] = ["SSH_AUTH_SOCK", "KRB5CCNAME", "PATH"];

pub type Variables = BTreeMap<String, String>;

/// The same in every process of the account.
pub fn fixed() -> Vec<(&'static str, OsString)> {
    let mut variables = vec![("PATH", PATH.into()), ("LANG", "C.UTF-8".into())];
    if let Some(account) = crate::lookup::account() {
        let name = || OsString::from(&account.name);
        variables.extend([
            ("HOME", account.dir.clone().into()),
            ("USER", name()),
            ("LOGNAME", name()),
        ]);
    }
    variables
}

/// What another process needs of this one's environment, to log in as it does.
pub fn for_ssh() -> Variables {
    FOR_SSH.into_iter().filter_map(|name| Some((name.into(), std::env::var(name).ok()?))).collect()
}
