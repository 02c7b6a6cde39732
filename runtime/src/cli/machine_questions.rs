//! Commands that ask about the machine, and would pass the jail's answer off as the machine's.

const ABOUT_THE_MACHINE: &str = "ps top pstree pgrep pidof lsof fuser ss netstat ip ifconfig route df \
    mount findmnt lsblk dpkg dpkg-query apt apt-cache rpm dnf yum apk pacman journalctl systemctl who \
    w last lastlog getent sysctl";
const FILES_OF_THE_JAIL: [&str; 5] =
    ["/etc/passwd", "/etc/group", "/etc/hosts", "/proc/mounts", "/proc/net/"];
/// They run the command that follows their own options.
const WRAPPERS: &str =
    "env sudo nice nohup time timeout watch xargs exec command if then else do while until !";

/// One line for the user, if `command` calls for one.
pub fn note(command: &[String], observes: bool) -> Option<String> {
    let (programs, is_among) = (programs(command), |list: &str, word: &str| {
        list.split_whitespace().any(|one| one == word)
    });
    if observes {
        let mut words = command.iter().flat_map(|word| word.split_whitespace());
        let asks_owners = words.any(|word| {
            is_among("-user -group -uid -gid -nouser -nogroup -ls", word)
                || word.starts_with("-l")
                || word.starts_with("-al")
                || word.contains("%U")
        });
        return programs.iter().find_map(|&program| match program {
            "mount" | "findmnt" => Some(format!("`{program}` showed the jail's read-only view of the mounts; /proc/mounts has the machine's own")),
            "find" | "ls" | "stat" if asks_owners || program == "stat" => Some(format!(
                "to `{program}`, files of others belong to nobody and nogroup, unless the login is root; the kernel hides their owners from a jail"
            )),
            _ => None,
        });
    }
    let files = command.iter().flat_map(|word| word.split_whitespace());
    let mut files =
        files.filter(|word| FILES_OF_THE_JAIL.iter().any(|file| word.starts_with(file)));
    let asked = programs.into_iter().find(|program| is_among(ABOUT_THE_MACHINE, program));
    let asked = asked.or_else(|| files.next().and(command.first().map(String::as_str)))?;
    Some(format!("`{asked}` saw only the jail, not the machine; --observe shows it the machine"))
}

/// The names of those that `command` starts, as far as its words tell.
fn programs(command: &[String]) -> Vec<&str> {
    let words = Vec::from_iter(command.iter().map(String::as_str));
    let is_shell = program(&words).is_some_and(|name| name.ends_with("sh"));
    let script = words
        .windows(2)
        .find(|pair| is_shell && pair[0].starts_with('-') && pair[0].ends_with('c'));
    let parts = script
        .into_iter()
        .flat_map(|pair| pair[1].split(['|', ';', '&', '\n', '(', ')', '`', '{']));
    let in_script = parts.filter_map(|part| program(&Vec::from_iter(part.split_whitespace())));
    program(&words).into_iter().chain(in_script).collect()
}

fn program<'a>(words: &[&'a str]) -> Option<&'a str> {
    let is_in_front = |word: &&&str| {
        WRAPPERS.split(' ').any(|wrapper| wrapper == **word)
            || word.contains('=')
            || word.starts_with(|first: char| first == '-' || first.is_ascii_digit())
    };
    words.iter().find(|word| !is_in_front(word))?.rsplit('/').next()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_program_counts_where_it_is_run_and_not_where_it_is_named() {
        let asks = |line: &str| super::note(&shlex::split(line).unwrap(), false).is_some();
        let questions = "ps aux|/bin/df -h|timeout 5 ss -ltn|sh -c 'echo $(LANG=C dpkg -l)'|bash -lc 'cd /; ps'|cat /etc/passwd";
        assert!(questions.split('|').all(asks));
        assert!(!"echo ps|sh -c 'echo df'|python3 -c 'df = 1'|ls top".split('|').any(asks));
    }
}
