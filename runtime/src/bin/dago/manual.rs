//! Man pages and shell completions, made from the programs' own options.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use dago::cli::run;

pub fn write(share: &Path) -> Result<()> {
    let folder = |name: &str| {
        let path = share.join(name);
        fs::create_dir_all(&path).with_context(|| format!("can't make {}", path.display()))?;
        anyhow::Ok(path)
    };
    for command in [crate::Arguments::command(), run::Arguments::command()] {
        let name = command.get_name();
        clap_mangen::generate_to(command.clone(), folder("man/man1")?)?;
        for (shell, path) in [
            (Shell::Bash, folder("bash-completion/completions")?.join(name)),
            (Shell::Zsh, folder("zsh/vendor-completions")?.join(format!("_{name}"))),
            (Shell::Fish, folder("fish/vendor_completions.d")?.join(format!("{name}.fish"))),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command.clone(), name, &mut script);
            fs::write(&path, script).with_context(|| format!("can't write {}", path.display()))?;
        }
    }
    Ok(())
}
