//! Commands that ask about the machine, and would pass the jail's answer off as the machine's.

use std::path::Path;

const ABOUT_THE_MACHINE: &str = "ps top pstree pgrep pidof lsof fuser ss netstat ip ifconfig route df \
    mount findmnt lsblk dpkg dpkg-query apt apt-cache rpm dnf yum apk pacman journalctl systemctl who \
    w last lastlog getent sysctl";
const FILES_OF_THE_JAIL: [&str; 5] =
    ["/etc/passwd", "/etc/group", "/etc/hosts", "/proc/mounts", "/proc/net/"];
/// To these, a folder that the jail lacks most of is no error.
const SEARCHERS: &str = "du find grep egrep fgrep rg tree";
const FOLDERS_OF_THE_JAIL: [&str; 3] = ["/etc", "/home", "/var"];
const OWNER_TESTS: &str = "-user -group -uid -gid -nouser -nogroup -ls";
/// They run the command that follows their own options.
const WRAPPERS: &str =
    "env sudo nice nohup time timeout watch xargs exec command if then else do while until !";

/// A program's bare name, and its arguments.
type Call<'a> = (&'a str, Vec<&'a str>);

fn is_among(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|one| one == word)
}

/// One line for the user, if `command` calls for one. `shared` are the places of the jail's shares.
pub fn note(command: &[String], observes: bool, shared: &[&Path]) -> Option<String> {
    let calls = calls(command);
    if observes {
        return calls.iter().find_map(note_for_observer);
    }
    let is_the_jails = |word: &&str| {
        let path = Path::new(word);
        let is_meant = [dago_wire::HOME, "/var/tmp"]
            .map(Path::new)
            .iter()
            .chain(shared)
            .any(|place| path.starts_with(place));
        *word == "/" || !is_meant && FOLDERS_OF_THE_JAIL.iter().any(|top| path.starts_with(top))
    };
    let asks = |(program, words): &&Call| {
        let patterns = usize::from(program.ends_with("grep") || *program == "rg");
        let mut paths = words.iter().filter(|word| !word.starts_with('-')).skip(patterns);
        is_among(ABOUT_THE_MACHINE, program)
            || is_among(SEARCHERS, program) && paths.any(is_the_jails)
    };
    let files = command.iter().flat_map(|word| word.split_whitespace());
    let mut files =
        files.filter(|word| FILES_OF_THE_JAIL.iter().any(|file| word.starts_with(file)));
    let asked = calls.iter().find(asks).map(|call| call.0);
    let asked = asked.or_else(|| files.next().and(command.first().map(String::as_str)))?;
    Some(format!("`{asked}` saw only the jail, not the machine; --observe shows it the machine"))
}

fn note_for_observer((program, words): &Call) -> Option<String> {
    let asks_owners = |word: &&str| match *program {
        "ls" => word.starts_with('-') && !word.starts_with("--") && word.contains('l'),
        _ => is_among(OWNER_TESTS, word) || word.contains("%U"),
    };
    let is_home = |word: &&str| {
        ["~", "$HOME"].iter().any(|home| Path::new(&word.replace('"', "")).starts_with(home))
    };
    match *program {
        "mount" | "findmnt" => Some(format!(
            "`{program}` showed the jail's read-only view of the mounts; /proc/mounts has the machine's own"
        )),
        _ if (*program == "ls" || is_among(SEARCHERS, program)) && words.iter().any(is_home) => {
            Some(format!(
                "to `{program}`, ~ and $HOME were the jail's own home; for the login's, write its path"
            ))
        }
        "find" | "ls" | "stat" if *program == "stat" || words.iter().any(asks_owners) => {
            Some(format!(
                "to `{program}`, files of others belong to nobody and nogroup, unless the login is root; the kernel hides their owners from a jail"
            ))
        }
        _ => None,
    }
}

/// Those that `command` starts, as far as its words tell.
fn calls(command: &[String]) -> Vec<Call<'_>> {
    let words = Vec::from_iter(command.iter().map(String::as_str));
    let own = call(words.iter().copied());
    let is_shell = own.as_ref().is_some_and(|(name, _)| name.ends_with("sh"));
    let script = words
        .windows(2)
        .find(|pair| is_shell && pair[0].starts_with('-') && pair[0].ends_with('c'));
    let parts = script
        .into_iter()
        .flat_map(|pair| pair[1].split(['|', ';', '&', '\n', '(', ')', '`', '{']));
    own.into_iter().chain(parts.filter_map(|part| call(part.split_whitespace()))).collect()
}

fn call<'a>(words: impl Iterator<Item = &'a str>) -> Option<Call<'a>> {
    let mut words = words.skip_while(|word| {
        is_among(WRAPPERS, word)
            || word.contains('=')
            || word.starts_with(|first: char| first == '-' || first.is_ascii_digit())
    });
    Some((words.next()?.rsplit('/').next()?, words.collect()))
}

#[cfg(test)]
mod tests {
    fn note(line: &str, observes: bool) -> String {
        let shared = [std::path::Path::new("/var/log")];
        super::note(&shlex::split(line).unwrap(), observes, &shared).unwrap_or_default()
    }

    #[test]
    fn a_program_counts_where_it_is_run_and_not_where_it_is_named() {
        let asks = |line: &str| !note(line, false).is_empty();
        let questions = "ps aux|/bin/df -h|timeout 5 ss -ltn|sh -c 'echo $(LANG=C dpkg -l)'|bash -lc 'cd /; ps'|cat /etc/passwd";
        assert!(questions.split('|').all(asks));
        assert!(!"echo ps|sh -c 'echo df'|python3 -c 'df = 1'|ls top".split('|').any(asks));
    }

    #[test]
    fn a_search_counts_in_the_folders_that_the_jail_has_of_its_own() {
        let asks = |line: &str| !note(line, false).is_empty();
        assert!("du -sh /var|find / -name a|grep -rs Root /etc/ssh|du /home/".split('|').all(asks));
        assert!(
            !"du /home/agent/a|grep a /var/log/b|du /usr /var/tmp|du /etcetera|grep -r /etc/a app"
                .split('|')
                .any(asks)
        );
    }

    #[test]
    fn an_observer_hears_of_owners_and_of_the_home_only_if_it_asks_about_those() {
        assert!(
            ["ls -hal /", "find / -user a", "stat /"]
                .iter()
                .all(|line| note(line, true).contains("nobody"))
        );
        assert!(
            ["sh -c 'du -sh ~'", "sh -c 'ls \"$HOME\"/a'"]
                .iter()
                .all(|line| note(line, true).contains("own home"))
        );
        assert_eq!(
            ["sh -c 'ls /etc | wc -l'", "sh -c 'du ~ada'"].map(|line| note(line, true)),
            ["", ""]
        );
    }
}
