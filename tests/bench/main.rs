//! DAGO beside its peers, in turns in one run. Every command runs as the unprivileged account; root
//! only starts them, and reads their memory. `./x bench PART...` runs some of the parts.

mod checker;
mod fleet;
mod growth;
mod hops;
mod measure;
mod python;
mod rules;
mod sandbox;
mod slurm;
mod start;
mod tcp;
mod workspace;

use dago_tests::Lab;

type Part = fn(&Lab);

const PARTS: [(&str, Part); 20] = [
    ("start", start::main),
    ("cgroup", start::with_cgroups),
    ("idle", start::idle),
    ("sandbox", sandbox::main),
    ("sandboxes", sandbox::many),
    ("workspace", workspace::main),
    ("python", python::main),
    ("archives", growth::archives),
    ("rules", rules::main),
    ("tcp", tcp::main),
    ("hop", hops::warm),
    ("long", hops::long),
    ("output", hops::output),
    ("heavy", hops::heavy),
    ("checker", checker::main),
    ("fleet", fleet::main),
    ("slurm", slurm::main),
    ("setdata", growth::setdata),
    ("alive", growth::alive),
    ("many", growth::many),
];

fn main() {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    match &words[..] {
        [role, address] if role == tcp::CLIENT => return tcp::client(address),
        [role, setting] if role == start::IN_GUEST => return start::in_guest(setting),
        _ => {}
    }
    let names = PARTS.map(|(name, _)| name);
    assert!(words.iter().all(|word| names.contains(&&**word)), "the parts are {names:?}");
    let missing = &Lab::new().dago_run(&["--", "true"]).ok().report["missing"];
    println!("Protections that this machine lacks: {missing}");
    println!("The hosts' spools are on {}", Lab::new().bash("findmnt -no FSTYPE -T .").line());
    for (name, part) in PARTS {
        if words.is_empty() || words.iter().any(|word| word == name) {
            part(&Lab::new());
        }
    }
}
