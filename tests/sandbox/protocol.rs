//! The protocol, as a client that was written from docs/formats.md speaks it.

use dago_tests::{Lab, Run, project};

#[test]
fn a_client_of_its_own_runs_many_commands_on_one_connection() {
    let lab = Lab::new();
    let _host = lab.host("a", "sandboxes = 5\npids = 500");
    let (client, config) = (project("client.py"), lab.at("sender/ssh_config"));
    for server in
        [&["dago-run", "--sandbox-protocol"][..], &["ssh", "-F", &config, "a", "dago-sandbox"]]
    {
        lab.command("/usr/bin/python3")
            .arg(&client)
            .args(server)
            .run()
            .ok()
            .prints("all is well\n");
    }
}
