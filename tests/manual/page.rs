//! A page of the manual, followed from top to bottom.

use std::collections::VecDeque;
use std::process::Command;

use dago_tests::{ACCOUNT, Lab, Ran, Run, project};

/// Stock ssh gets the settings that a reader has in `~/.ssh/config`.
const PRELUDE: &str = r#"exec 2>&1; ssh() { command ssh -F "$DAGO_HOME/ssh_config" "$@"; }"#;

pub fn read(path: &str) -> String {
    std::fs::read_to_string(project("source").join(path)).expect(path)
}

/// The fenced blocks that name a language, each with that name. The others are drawings and output.
pub fn blocks(text: &str) -> Vec<(String, String)> {
    let fenced = text.split("\n```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    let named = fenced.filter(|(language, _)| !language.is_empty());
    named.map(|(language, text)| (language.to_owned(), format!("{text}\n"))).collect()
}

/// A command of a `console` block.
struct Step {
    /// What stands before the `$`: the name of a DAGO home in the lab.
    who: String,
    command: String,
    shown: Vec<String>,
}

fn steps(block: &str) -> Vec<Step> {
    let (mut steps, mut lines) = (Vec::<Step>::new(), block.lines());
    while let Some(line) = lines.next() {
        match line.split_once("$ ").filter(|(who, _)| who.chars().all(char::is_alphanumeric)) {
            None => steps.last_mut().expect("a prompt comes first").shown.push(line.to_owned()),
            Some((who, command)) => {
                let mut command = command.to_owned();
                if command.ends_with("<<'END'") {
                    let text: Vec<_> = lines.by_ref().take_while(|line| *line != "END").collect();
                    command += &format!("\n{}\nEND", text.join("\n"));
                }
                steps.push(Step { who: who.to_owned(), command, shown: Vec::new() });
            }
        }
    }
    steps
}

/// Dropping it fails the test if an example was left out.
pub struct Page<'a> {
    lab: &'a Lab,
    path: &'a str,
    blocks: Vec<(String, String)>,
    steps: VecDeque<Step>,
    stand_ins: Vec<(String, String)>,
    folder: String,
}

impl<'a> Page<'a> {
    /// The lab's folder stands for the checkout, and its `srv` for `/srv`.
    pub fn open(lab: &'a Lab, path: &'a str) -> Self {
        let (consoles, blocks): (Vec<_>, Vec<_>) =
            blocks(&read(path)).into_iter().partition(|(language, _)| language == "console");
        let steps = consoles.iter().flat_map(|(_, block)| steps(block)).collect();
        lab.command("cp").arg("-r").arg(project("examples")).arg(".").run().ok();
        let mut page = Self { lab, path, blocks, steps, stand_ins: Vec::new(), folder: ".".into() };
        page.stand_in("/srv/", &lab.at("srv/")).stand_in("agent@", &format!("{ACCOUNT}@"));
        page
    }

    /// From now on, `ours` takes the place of what the reader would have to fill in.
    pub fn stand_in(&mut self, printed: &str, ours: &str) -> &mut Self {
        self.stand_ins.push((printed.to_owned(), ours.to_owned()));
        self
    }

    fn filled(&self, text: &str) -> String {
        self.stand_ins.iter().fold(text.to_owned(), |text, (old, new)| text.replace(old, new))
    }

    /// The next block in `language`.
    #[track_caller]
    pub fn block(&mut self, language: &str) -> String {
        let index = self.blocks.iter().position(|(its, _)| its == language);
        let (_, text) = self.blocks.remove(index.expect("the page has no such block left"));
        self.filled(&text)
    }

    /// The next command and the output that is shown for it, for a test that runs it its own way.
    #[track_caller]
    pub fn take(&mut self) -> (String, Vec<String>) {
        let step = self.steps.pop_front().expect("the page has no command left");
        (self.filled(&step.command), step.shown)
    }

    /// The next command, as it is printed.
    pub fn peek(&self) -> &str {
        &self.steps[0].command
    }

    /// Passes over a command that this suite can't run.
    #[track_caller]
    pub fn pass_over(&mut self, start: &str) -> &mut Self {
        let (command, _) = self.take();
        assert!(command.starts_with(start), "{command} is not {start}");
        self
    }

    /// The next command, ready to start.
    #[track_caller]
    pub fn command(&mut self) -> (Command, Vec<String>) {
        let who = self.steps.front().map(|step| step.who.clone()).filter(|who| !who.is_empty());
        let (line, shown) = self.take();
        let mut bash = self.lab.command("bash");
        bash.args(["-e", "-o", "pipefail", "-c", &format!("{PRELUDE}\n{line}")]);
        bash.current_dir(self.lab.path(&self.folder));
        bash.envs(who.map(|who| ("DAGO_HOME", self.lab.path(&who))));
        if let Some(folder) = line.strip_prefix("cd ") {
            self.folder = folder.to_owned();
        }
        (bash, shown)
    }

    /// Runs the next command, which must print what the page shows.
    #[track_caller]
    pub fn step(&mut self) -> Ran {
        let (mut command, shown) = self.command();
        let ran = command.run();
        println!("{:?}\n{}", command.get_args().last().unwrap(), ran.stdout);
        assert_shows(&shown, &ran.stdout);
        ran
    }

    /// Runs all commands that are left, which must succeed.
    #[track_caller]
    pub fn finish(&mut self) {
        while !self.steps.is_empty() {
            self.step().ok();
        }
    }
}

impl Drop for Page<'_> {
    fn drop(&mut self) {
        let commands = self.steps.iter().map(|step| &step.command);
        let left: Vec<_> = commands.chain(self.blocks.iter().map(|(_, text)| text)).collect();
        assert!(
            left.is_empty() || std::thread::panicking(),
            "{} has examples that its test does not run: {left:#?}",
            self.path
        );
    }
}

/// Each line that is `shown` is in the `output`, in that order.
#[track_caller]
pub fn assert_shows(shown: &[String], output: &str) {
    let mut lines = output.lines();
    for wanted in shown.iter().filter(|line| !matches!(line.trim(), "" | "…")) {
        let found = lines.any(|line| fits(&words(wanted), &words(line)));
        assert!(found, "the page shows\n{wanted}\nbut the output is\n{output}");
    }
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// A lone `…` stands for any words.
fn fits(shown: &[&str], real: &[&str]) -> bool {
    match (shown, real) {
        (["…", rest @ ..], _) => (0..=real.len()).any(|skip| fits(rest, &real[skip..])),
        ([word, shown @ ..], [other, real @ ..]) => {
            (word == other || varies(word) && varies(other)) && fits(shown, real)
        }
        _ => shown.is_empty() && real.is_empty(),
    }
}

/// IDs, dates and measurements differ from run to run.
fn varies(word: &str) -> bool {
    let word = word.trim_end_matches([';', ',', ':']);
    let is_id = word.len() >= 6 && word.chars().all(|c| c.is_ascii_hexdigit() || c == '…');
    let has_unit = ["s", "B", "Z"].iter().any(|unit| word.ends_with(unit));
    is_id || has_unit && word.starts_with(|first: char| first.is_ascii_digit())
}
