//! `dago --help`, with the verbs grouped by who types them.

use clap::Command;

/// The common ones come first, in each group too.
const GROUPS: [(&str, &[&str]); 5] = [
    ("Run code", &["sandbox", "send", "info", "doctor"]),
    (
        "Follow what you have sent",
        &["ls", "status", "wait", "fetch", "kill", "rm", "trail", "verify"],
    ),
    ("Write agents", &["new", "pack", "inspect", "unseal", "wind"]),
    ("Look after a host", &["host", "ps", "log", "usage", "image", "policy", "var", "credits"]),
    ("Review what a host holds", &["review", "release", "reject", "evidence"]),
];

pub fn grouped(command: Command) -> Command {
    let heading = *command.get_styles().get_header();
    let mut template = String::from("{about-with-newline}\n{usage-heading} {usage}\n\n");
    for (title, verbs) in GROUPS {
        template += &format!("{heading}{title}:{heading:#}\n");
        for verb in verbs.iter().filter_map(|verb| command.find_subcommand(verb)) {
            template +=
                &format!("  {:8} {}\n", verb.get_name(), verb.get_about().unwrap_or_default());
        }
        template += "\n";
    }
    command.help_template(
        template + &format!("{heading}Options:{heading:#}\n{{options}}{{after-help}}"),
    )
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn each_verb_is_in_one_group() {
        let command = crate::Arguments::command();
        let shown = command.get_subcommands().filter(|verb| !verb.is_hide_set());
        let mut verbs: Vec<_> = shown.map(|verb| verb.get_name()).collect();
        let mut grouped = super::GROUPS.map(|(_, verbs)| verbs).concat();
        verbs.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(verbs, grouped);
    }
}
