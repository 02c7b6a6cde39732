//! An agent that asks for less than its tier grants of everything, and tells what it got.

use dago_tests::{Host, Lab, echo_server};

use crate::Programs;

const CODE: &str = r#"
[ $DAGO_HOST = "$to" ] || go --wait 1h $to
can() { if "$@" </dev/null >/dev/null 2>&1; then echo yes; else echo no; fi; }
minutes() { echo $((($(var get $1) + 59) / 60)); }
{
  echo memory $(cat /sys/fs/cgroup/memory.max) cpu $(cat /sys/fs/cgroup/cpu.max)
  echo cpu_time $(minutes cputime) wall_time $(minutes walltime)
  echo storage $(($(stat -fc '%b * %S' .) >> 20)) open_files $(ulimit -n)
  echo max_hops $(($(var get hops) + DAGO_HOP)) max_children $(var get children)
  echo env $ASKED $GRANTED image $DAGO_IMAGE shares $(cat /shared/*)
  echo ports $(can nc host $asked) $(can nc host $other) services $(can asked) $(can other)
  echo $(go other 2>&1 | grep -o 'does not allow') go
  echo $(mail_result other@example.org 2>&1 | grep -o 'does not allow') mail
  echo seccomp $(can ip link)
} | result
sh -c 'for i in $(seq 40); do sleep 60 & done' 2>/dev/null || echo pids under 40 >>agent.result
printf %99999s
"#;

const RESULT: &str = "memory 100663296 cpu 50000 100000
cpu_time 3 wall_time 7
storage 24 open_files 99
max_hops 5 max_children 3
env asked granted image box shares asked
ports yes no services yes no
does not allow go
does not allow mail
seccomp no
pids under 40
";

/// The top of host.toml that [`Probe::tier`] needs.
pub const SERVICES: &str = "service.asked.command = ['/bin/true']
service.other.command = ['/bin/true']";

pub struct Probe<'a> {
    lab: &'a Lab,
    /// The one that it asks for, and another.
    ports: [String; 2],
}

impl<'a> Probe<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        lab.write("shared/asked", "asked\n");
        lab.write("shared/other", "other\n");
        lab.bash(
            "set -e; mkdir -p box/bin; cp /bin/busybox box/bin; cd box/bin
             ln -s busybox sh; for name in cat stat nc grep ip seq sleep; do ln -s busybox $name; done
             tar -C .. -cf ../../box.tar .",
        )
        .ok();
        Self { lab, ports: [(); 2].map(|()| echo_server("127.0.0.1")) }
    }

    /// Every key that an agent can ask for, and the `ports` besides.
    pub fn tier(&self, ports: &[&str]) -> String {
        let ([asked, other], shared) = (&self.ports, self.lab.at("shared"));
        let ports = [&[asked.as_str(), other], ports].concat();
        format!(
            "memory = '200MiB'\ncpu = 2\ncpu_time = '20m'\nwall_time = '2h'\npids = 100
             storage = '100MiB'\nmax_output = '1MiB'\nopen_files = 200\nmax_hops = 50\nmax_children = 8
             env = {{ GRANTED = 'granted' }}\nports = {ports:?}\ngo = ['a', 'b', 'other']
             mail = ['*@example.org']\nservices = ['asked', 'other']\nkeep_groups = true
             shares = ['{shared}/asked:/shared/asked', '{shared}/other:/shared/other']
             image = 'host'\nimages = ['box']\nseccomp = 'default'"
        )
    }

    /// Gives the host the image that it asks for.
    pub fn equip(&self, host: &Host) {
        host.dago(&["image", "import", "box.tar"]).ok();
    }

    /// Sends it to `a` twice, to run at `to`: with its requests as flags, and in agent.toml.
    pub fn send(&self, sender: Programs, to: &str) -> [String; 2] {
        let (lab, [asked, other]) = (self.lab, &self.ports);
        for name in ["flags", "manifest"] {
            lab.write(&format!("{name}/agent.code"), CODE);
            lab.write(&format!("{name}/agent.data"), format!("asked={asked}\nother={other}\n"));
        }
        lab.write(
            "manifest/agent.toml",
            format!(
                "name = 'probe'\ninterpreter = '/bin/sh'\nstate = ['log/']
                 memory = '96MiB'\ncpu = 0.5\ncpu_time = '3m'\nwall_time = '7m'\npids = 30
                 storage = '24MiB'\nmax_output = '64KiB'\nopen_files = 99\nmax_hops = 5\nmax_children = 3
                 env = {{ ASKED = 'asked' }}\nports = ['{asked}']\ngo = ['b']\nmail = ['ada@example.org']
                 services = ['asked']\nshares = ['/shared/asked']\nkeep_groups = true
                 image = 'box'\nseccomp = 'strict'"
            ),
        );
        let flags = format!(
            "flags --memory 96M --cpu 0.5 --cpu-time 3m --wall-time 7m --pids 30 --storage 24M
             --max-output 64K --open-files 99 --max-hops 5 --max-children 3 --env ASKED=asked
             --allow-port {asked} --allow-go b --allow-mail ada@example.org --allow-service asked
             --share /shared/asked --keep-groups --image box --seccomp strict"
        );
        [&flags, "manifest"].map(|agent| {
            let words = format!("send --detach --set to={to} a {agent}");
            sender.dago(lab, &words.split_whitespace().collect::<Vec<_>>()).line()
        })
    }

    /// Waits for it. It has to have got just what it asked for.
    #[track_caller]
    pub fn check(&self, sender: Programs, id: &str) {
        let words = ["wait", id, "--quiet", "--out", id, "--report", "report.json"];
        let mut ran = sender.dago(self.lab, &words).exits(137);
        assert_eq!(self.lab.read(&format!("{id}/agent.result")), RESULT, "{}", ran.stderr);
        ran.report = self.lab.read_json("report.json");
        ran.reports("reason", "output");
    }
}
