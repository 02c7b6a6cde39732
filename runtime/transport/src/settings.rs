//! ssh's settings for one host, as `ssh -G` prints them.

#[derive(Debug, Clone, Default)]
pub(crate) struct Settings(pub String);

/// What stands between ssh and the host.
pub(crate) enum Proxy {
    Jump(String),
    Command(String),
}

impl Settings {
    /// `keyword` is in lower case.
    pub fn all<'a>(&'a self, keyword: &str) -> impl Iterator<Item = &'a str> {
        self.0.lines().filter_map(move |line| line.strip_prefix(keyword)?.strip_prefix(' '))
    }

    pub fn get(&self, keyword: &str) -> Option<&str> {
        self.all(keyword).next()
    }

    pub fn proxy(&self) -> Option<Proxy> {
        let jump = self.get("proxyjump").map(|hosts| Proxy::Jump(hosts.into()));
        jump.or(self.get("proxycommand").map(|command| Proxy::Command(command.into())))
    }

    pub fn has_connect_timeout(&self) -> bool {
        self.get("connecttimeout").is_some_and(|seconds| seconds != "none")
    }

    pub fn has_keep_alive(&self) -> bool {
        // Debian's ssh takes 300 for itself in batch mode.
        let unset = if self.get("batchmode") == Some("yes") { ["0", "300"] } else { ["0"; 2] };
        self.get("serveraliveinterval").is_some_and(|seconds| !unset.contains(&seconds))
    }
}
