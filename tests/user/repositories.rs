//! `--out` into a repository: commits come back, and what its tools would run does not.

use dago_tests::{Lab, Ran};

use crate::files::by_every_way;

const INIT: &str = "init() { git init -q $1; git -C $1 config user.name Ada
    git -C $1 config user.email ada@example.org; git -C $1 commit -q --allow-empty -m first; }; init w";

/// Runs `script` on `w`, which `setup` has worked on, and mirrors that back.
#[track_caller]
fn mirror(setup: &str, options: &[&str], script: &str) -> (Lab, Ran) {
    let lab = Lab::new();
    lab.bash(&format!("set -e; {INIT}; cd w; {setup}")).ok();
    let script = format!("set -e; {script}; echo made >made");
    let ran = lab.jail(&[&["--in", "w/.", "--out", "w", "--mirror"], options].concat(), &script);
    assert_eq!(lab.read("w/made"), "made\n", "{}", ran.stderr);
    (lab, ran.ok())
}

#[test]
fn a_commit_survives_gc_in_a_mirror_and_plain_out_says_what_it_lacks() {
    by_every_way(|way| {
        let job = "run --in w/. -- sh -c 'git commit -q --allow-empty -m second; git gc -q'";
        way.bash("--out plain", &format!("{INIT}; {job}")).ok().says("deletions (.git/");
        let script = format!("{job}; git -C w fsck --strict 2>/dev/null; git -C w log --format=%s");
        way.bash("--out w --mirror", &script).ok().prints("second\nfirst\n").never_says("left out");
    });
}

#[test]
fn a_hook_runs_outside_only_if_it_was_asked_for() {
    by_every_way(|way| {
        let script =
            "run --in w/. -- sh -c 'cd .git/hooks; echo echo hooked >post-checkout; chmod +x *'
            git -C w checkout -q --detach 2>&1";
        way.0.bash(&format!("{INIT}; rm w/.git/hooks/*")).ok();
        way.bash("--out w", script)
            .ok()
            .prints("")
            .says("(.git/hooks/post-checkout)")
            .says("--allow-hooks");
        way.bash("--out w --allow-hooks", script).ok().prints("hooked\n");
    });
}

#[test]
fn nothing_that_a_tool_would_run_is_written_or_removed() {
    let submodule = "init ../s; git -c protocol.file.allow=always submodule -q add ../s s";
    let worktree = "git worktree add -q t";
    let bare = "mkdir -p b/objects b/refs; echo ref: refs/heads/x >b/HEAD";
    for (setup, before, path) in [
        (":", ":", ".git/config"),
        (":", ":", ".git/config.worktree"),
        (":", ":", ".git/commondir"),
        (":", ":", ".git/info/attributes"),
        (":", ":", ".git/objects/info/alternates"),
        (":", ":", ".git/rebase-merge/git-rebase-todo"),
        (":", ":", ".git/HOOKS/pre-commit"),
        (":", ":", ".GIT/config"),
        (":", ":", "GIT~1/config"),
        (":", ":", ".g\u{200c}it./config"),
        (":", ":", ".git/modules/new/config"),
        (":", ":", "src/.git"),
        (":", "git init -q nested", "nested/.git/HEAD"),
        (":", bare, "b/config"),
        ("mkdir -p b/objects b/refs; touch b/config", ":", "b/HEAD"),
        ("git init -q --bare b", ":", "b/hooks/update"),
        (submodule, ":", ".git/modules/s/config"),
        (submodule, ":", ".git/modules/s/hooks/pre-commit"),
        (submodule, ":", "s/.git"),
        (worktree, ":", ".git/worktrees/t/commondir"),
        (worktree, ":", ".git/worktrees/t/config.worktree"),
        ("git config core.hooksPath tools/hooks", ":", "tools/hooks/pre-commit"),
        ("git config core.hooksPath .husky/_", ":", ".husky/pre-commit"),
        ("git config include.path ../shared", ":", "shared"),
        ("ln -s ../../check .git/hooks/pre-commit", ":", "check"),
        ("rm -r .git/hooks; ln -s ../hooks .git/hooks", ":", "hooks/pre-commit"),
        ("mkdir .hg", ":", ".hg/hgrc"),
        ("mkdir .hg", ":", ".hg/sharedpath"),
        (":", ":", "nested/.hg/requires"),
        ("mkdir .jj", ":", ".jj/repo/config.toml"),
    ] {
        let script = format!("{before}; mkdir -p $(dirname {path}); echo '#theirs' >>{path}");
        let (lab, ran) = mirror(setup, &[], &script);
        ran.says("--allow-hooks");
        lab.bash(&format!("grep -s theirs w/{path}")).prints("");
    }
    let (lab, ran) = mirror(":", &[], "rm -r .git; mkdir x; ln -s x .git");
    ran.says("--allow-hooks");
    lab.bash("ls w/.git/{config,HEAD}").ok();
}

#[test]
fn no_link_puts_other_hooks_in_place_or_leads_to_them() {
    let links = "mkdir -p evil/hooks; ln -s evil tools; ln -s .git/config notes; ln -s ../../evil .git/refs/x";
    let (lab, ran) = mirror("git config core.hooksPath tools/hooks", &[], links);
    ran.says("(.git/refs/x, tools)").says("(notes)");
    lab.bash("find w -type l").prints("");
}

#[test]
fn ordinary_work_on_branches_and_submodules_comes_back() {
    let setup = "init ../s; git -c protocol.file.allow=always submodule -q add ../s s";
    let work =
        "git checkout -q -b hooks; mkdir hooks; touch config hooks/a; git add .; git commit -qm x
        git tag config; echo 1 >config; git stash -q; git merge -q hooks
        git -C s -c user.name=a -c user.email=a@b commit -q --allow-empty -m inner";
    let (lab, ran) = mirror(setup, &[], work);
    ran.never_says("left out");
    lab.bash("cd w; git branch --show-current; git tag; git stash list | wc -l; git -C s log -1 --format=%s")
        .prints("hooks\nconfig\n1\ninner\n");
}

#[test]
fn a_new_repository_outside_any_other_comes_whole_with_a_warning() {
    let lab = Lab::new();
    lab.jail(&["--out", "out", "--mirror"], INIT).ok().says("a new repository with its hooks");
    lab.bash("git -C out/w config user.name").prints("Ada\n");
    lab.jail(&["--out", "out/w/results"], "git init -q").ok().says("--allow-hooks");
    lab.bash("ls -A out/w/results").prints("");
}
