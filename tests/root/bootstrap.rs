//! Caches that `--bootstrap` must not use.

use dago_tests::Lab;

use crate::Machine;

#[test]
fn a_cache_that_is_another_users_or_noexec_is_refused_by_name() {
    for (changes, words) in [
        ("mkdir -p -m 777 cache/dago", "another user owns"),
        ("mount -t tmpfs -o noexec,mode=777 none cache", "(noexec); set XDG_CACHE_HOME"),
    ] {
        let lab = Lab::new();
        let cache = lab.folder("cache");
        let login = format!("ForceCommand none\nSetEnv XDG_CACHE_HOME={}", cache.display());
        let machine = Machine::with(&lab, changes);
        let _server = machine.host("web").sshd(&login).start();
        lab.dago(&["send", "--bootstrap", "web", "--", "echo", "ran"]).refuses(words).prints("");
    }
}
