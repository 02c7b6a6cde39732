//! What the pages point at.

use std::fs;
use std::path::{Path, PathBuf};

use dago_tests::project;

use crate::page::{blocks, read};

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let below = |path: PathBuf| match path.is_dir() {
        true => files(&path, extension),
        false => {
            Vec::from_iter(path.extension().is_some_and(|its| its == extension).then_some(path))
        }
    };
    entries.flat_map(below).collect()
}

fn text_of(files: &[PathBuf]) -> String {
    files.iter().map(|file| fs::read_to_string(file).unwrap()).collect()
}

/// Each page's path in the checkout.
fn pages() -> Vec<String> {
    let name = |page: PathBuf| page.strip_prefix(project("source")).unwrap().display().to_string();
    let pages: Vec<_> = files(&project("source"), "md").into_iter().map(name).collect();
    assert!(pages.iter().any(|page| page == "README.md"));
    pages
}

fn prose(text: &str) -> String {
    text.split("\n```").step_by(2).collect()
}

fn anchors(text: &str) -> Vec<String> {
    let anchor = |heading: &str| {
        let kept = heading.trim().chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    prose(text)
        .lines()
        .filter(|line| line.starts_with('#'))
        .map(|line| anchor(line.trim_start_matches('#')))
        .collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages() {
        let (path, text) = (project("source").join(&page), prose(&read(&page)));
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading =
                || anchors(&fs::read_to_string(&target).unwrap()).iter().any(|its| its == anchor);
            if !target.exists() || !anchor.is_empty() && !has_heading() {
                broken.push(format!("{page}: {link}"));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_page_is_in_the_readme_and_has_a_test_for_its_examples() {
    // The guest follows the first. The second's commands are the benchmarks. The rest are for
    // the suite `python`.
    let elsewhere = [
        "docs/cluster.md",
        "docs/host.md",
        "docs/performance.md",
        "docs/python.md",
        "docs/frameworks.md",
        "examples/evaluation/README.md",
        "examples/coding-loop/README.md",
    ];
    let (readme, tests) =
        (read("README.md"), text_of(&files(&project("source/tests/manual"), "rs")));
    for page in pages() {
        let is_listed = !page.starts_with("docs/") || readme.contains(&format!("]({page})"));
        assert!(is_listed, "README.md has no link to {page}");
        let is_followed = tests.contains(&format!("Page::open(&lab, \"{page}\")"));
        assert!(
            is_followed || blocks(&read(&page)).is_empty() || elsewhere.contains(&&*page),
            "no test of tests/manual follows {page}"
        );
    }
}

#[test]
fn the_tests_that_the_threat_model_names_exist() {
    let sources = text_of(&files(&project("source/tests"), "rs"));
    let page = read("docs/security.md");
    let cells = page.lines().filter_map(|line| line.strip_suffix(" |")?.rsplit(" | ").next());
    let names: Vec<_> = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    assert!(names.len() > 30);
    for name in names {
        let wanted = match (name.strip_suffix("::"), name.strip_prefix('…'), name.strip_suffix('…'))
        {
            (Some(module), ..) => format!("mod {module};"),
            (_, Some(end), _) => format!("{end}()"),
            (.., Some(start)) => format!("fn {start}"),
            _ => format!("fn {name}()"),
        };
        assert!(
            sources.contains(&wanted),
            "docs/security.md names {name}, and no test has that name"
        );
    }
}
