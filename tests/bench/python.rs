//! The Python package. `measure.py` takes the figures.

use dago_tests::{Lab, PYTHON_TOOLS, project};

use crate::measure::{plain_host, ssh, table, time};
use crate::start::BUBBLEWRAP;

pub fn main(lab: &Lab) {
    let _hosts = [lab.host("a", "sandboxes = 1"), plain_host(lab, "plain")];
    let mut peer = ssh(lab, "plain", "true");
    time(&mut peer);
    let mut python = lab.command(format!("{PYTHON_TOOLS}/bin/python"));
    python.arg(project("measure.py")).arg(BUBBLEWRAP).arg("ssh").args(peer.get_args());
    let output = python.stderr(std::process::Stdio::inherit()).output().unwrap();
    assert!(output.status.success());
    for line in String::from_utf8(output.stdout).unwrap().lines() {
        let (title, rows): (String, Vec<(String, Vec<f64>)>) = serde_json::from_str(line).unwrap();
        table(&title, &Vec::from_iter(rows.iter().map(|(name, figures)| (&**name, &figures[..]))));
    }
}
