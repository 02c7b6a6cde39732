//! The user's options for `srun`, which takes the first word that is no option for the job's command.

use anyhow::{Result, bail, ensure};

/// Those that would take the job's streams or its environment from us, long and short.
const OURS: [(&str, &str); 7] = [
    ("--input", "-i"),
    ("--output", "-o"),
    ("--error", "-e"),
    ("--label", "-l"),
    ("--quiet", "-Q"),
    ("--pty", ""),
    ("--export", ""),
];
/// The short options that take no value, so that another can follow in the same word.
const SWITCHES: &str = "EHOsuvXZ";
/// The variables that do the same.
pub(super) const VARIABLES: [&str; 4] =
    ["SLURM_STDINMODE", "SLURM_STDOUTMODE", "SLURM_STDERRMODE", "SLURM_LABELIO"];

/// Each option and its value as one word. They may come as two, or with a space between.
pub(super) fn as_single_words(given: &[String]) -> Result<Vec<String>> {
    let mut words = Vec::<String>::new();
    for word in given.iter().map(|word| word.trim()) {
        let lacks_value =
            |name: &str| name.len() == 2 || name.starts_with("--") && !name.contains('=');
        let join = |name: &str, value: &str| {
            format!("{name}{}{}", if name.len() == 2 { "" } else { "=" }, value.trim())
        };
        let name = word.split([' ', '=']).next().unwrap_or_default();
        if name.starts_with('-') && !name.trim_matches('-').is_empty() {
            let short_ones =
                format!("-{}", name[1..].trim_start_matches(|one| SWITCHES.contains(one)));
            // srun takes the start of a long name for the whole.
            let is_meant = |(long, short): &&(&str, &str)| {
                long.starts_with(name) || !short.is_empty() && short_ones.starts_with(short)
            };
            if let Some((long, _)) = OURS.iter().find(is_meant) {
                bail!(
                    "DAGO needs the job's streams and environment for itself; leave out srun's {long}"
                );
            }
            let split = word.split_once(' ').filter(|(name, _)| lacks_value(name));
            words.push(split.map_or(word.into(), |(name, value)| join(name, value)));
        } else {
            let name = words.pop().unwrap_or_default();
            ensure!(
                lacks_value(&name),
                "{word:?} is no option of srun's; write one like --slurm-option=--account=physics"
            );
            words.push(join(&name, word));
        }
    }
    Ok(words)
}

#[cfg(test)]
mod tests {
    fn words(given: &str) -> Result<String, String> {
        let words = super::as_single_words(&Vec::from_iter(given.split('|').map(String::from)));
        words.map(|words| words.join("|")).map_err(|why| why.to_string())
    }

    #[test]
    fn no_word_is_left_that_could_be_a_command() {
        assert_eq!(words("--exclusive user| -A  x|-C|a b").unwrap(), "--exclusive=user|-Ax|-Ca b");
        assert_eq!(words("--comment=a b|--qos|low|-O").unwrap(), "--comment=a b|--qos=low|-O");
        for given in ["id", "--comment=x|/bin/echo", "-Ax|id", "--|id", "-", "--qos|low|id", ""] {
            assert!(words(given).unwrap_err().contains("is no option"), "{given}");
        }
        for given in ["-l", "-vl", "-oout.log", "--output=x", "--out x", "--export=NONE", "--pty"] {
            assert!(words(given).unwrap_err().contains("leave out srun's"), "{given}");
        }
    }
}
