//! What the .deb holds. Only the guest installs it.

use dago_tests::{Lab, project};

fn unpacked() -> Lab {
    let lab = Lab::new();
    lab.bash(&format!("dpkg-deb --extract {}/dago_*.deb .", project("package").display())).ok();
    lab
}

#[test]
fn it_has_man_pages_and_completions_of_both_programs() {
    let lab = unpacked();
    for (page, words) in
        [("dago-run", "memory"), ("dago", "send"), ("dago-host-allow", "principal")]
    {
        lab.bash(&format!("zcat usr/share/man/man1/{page}.1.gz")).ok().says(".TH").says(words);
    }
    let complete = |program: &str, line: &str| {
        lab.bash(&format!(
            ". usr/share/bash-completion/completions/{program}; COMP_WORDS=({program} {line})
             COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             $(complete -p {program} | sed 's/.*-F \\([^ ]*\\).*/\\1/') {program} ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}
             echo ${{COMPREPLY[@]}}"
        ))
    };
    complete("dago", "host al").prints("allow\n");
    complete("dago-run", "--mem").prints("--memory\n");
    for file in ["zsh/vendor-completions/_dago-run", "fish/vendor_completions.d/dago-run.fish"] {
        assert!(lab.read(&format!("usr/share/{file}")).contains("wall-time"));
    }
}

#[test]
fn it_pulls_in_no_server() {
    let fields =
        format!("dpkg-deb --field {}/*.deb Depends Recommends", project("package").display());
    Lab::new().bash(&fields).ok().says("uidmap").never_says("openssh-server");
}
