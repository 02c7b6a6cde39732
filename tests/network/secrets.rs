//! Secrets that a jail uses and never sees.

use dago_tests::{Lab, Ran};

use crate::World;

const VALUE: &str = "hush-7c1f9e";
const SECRET: &str = "--secret KEY=api.pkg.test";

#[track_caller]
fn with_secret(world: &World, options: &str, script: &str) -> Ran {
    world.jail_after(
        &format!("KEY={VALUE} SSL_CERT_FILE=ca.crt"),
        &format!("{SECRET} {options}"),
        script,
    )
}

#[test]
fn curl_requests_and_fetch_send_the_value_to_its_server_and_a_stand_in_to_another() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let calls = r#"set -e; for url in https://{api,other}.pkg.test/; do
        curl -sSf -H "Authorization: Bearer $KEY" $url
        python3 -c 'import requests, sys; requests.get(sys.argv[1], headers={"Authorization": "Bearer " + sys.argv[2]}).raise_for_status()' $url $KEY
        node -e 'fetch(process.argv[1], {headers: {Authorization: `Bearer ${process.env.KEY}`}}).then(r => r.text())' $url
        done >/dev/null; echo $KEY"#;
    let stand_in = with_secret(&world, "--allow-port *.pkg.test:443", calls).line();
    assert_ne!(stand_in, VALUE);
    let thrice = |host, key: &str| vec![format!("{host}.pkg.test / Bearer {key}"); 3];
    assert_eq!(world.asked("get"), [thrice("api", VALUE), thrice("other", &stand_in)].concat());

    with_secret(
        &world,
        "--secret KEY=other.pkg.test",
        "curl -sSf -H Authorization:$KEY https://{api,other}.pkg.test",
    )
    .ok();
    assert_eq!(
        world.asked("get"),
        ["api", "other"].map(|host| format!("{host}.pkg.test / {VALUE}"))
    );
    with_secret(&world, "", "curl -sSf -u me:$KEY https://api.pkg.test").ok();
    assert_eq!(
        world.asked("get"),
        [format!(
            "api.pkg.test / Basic {}",
            lab.bash(&format!("printf me:{VALUE} | base64")).line()
        )]
    );
    with_secret(&world, "", "(echo $KEY; head -c 9M /dev/zero) >body; curl -sSf --data-binary @body https://api.pkg.test").ok();
    assert_eq!(
        world.asked("post"),
        [format!("api.pkg.test {} dago-secret-", stand_in.len() + 1 + (9 << 20))]
    );
}

#[test]
fn an_answer_that_comes_before_the_whole_request_is_passed_on() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let posts = r#"head -c 200K /dev/zero >body
        for n in $(seq 20); do curl -s -w '%{http_code}\n' --data-binary @body https://api.pkg.test/early; done"#;
    // As with no DAGO between them, curl may meet the reset first, and then has no status at all.
    with_secret(&world, "", posts).says("413").never_says("502");
}

#[test]
fn an_upgraded_connection_carries_both_ways_and_ends_with_its_server() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let client = r#"python3 - <<'END'
import socket, ssl, time
name = "api.pkg.test"
link = ssl.create_default_context().wrap_socket(socket.create_connection((name, 443)), server_hostname=name)
link.sendall(b"GET /upgrade HTTP/1.1\r\nHost: api.pkg.test\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
lines = link.makefile("rb")
while lines.readline().strip(): pass
link.sendall(b"echo\n")
print(lines.readline().decode(), end="")
try:
    for _ in range(600): link.sendall(b"unheard"); time.sleep(0.05)
except OSError: print("ended")
END"#;
    with_secret(&world, "", client).ok().prints("echo\nended\n");
}

#[test]
fn no_other_connection_is_opened_up_or_gets_the_value() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let issuer = |name| {
        format!(
            "openssl s_client -connect {name}.pkg.test:443 </dev/null 2>/dev/null | grep ^issuer"
        )
    };
    let options = "--allow-port *.pkg.test:443 --allow-port api.pkg.test:80";
    assert!(with_secret(&world, options, &issuer("api")).line().contains("DAGO"));
    assert!(with_secret(&world, options, &issuer("other")).line().ends_with("authority"));
    let curl = r#"curl -s -H "Authorization: $KEY""#;
    with_secret(&world, options, &format!("{curl} http://api.pkg.test")).ok();
    let fronted = with_secret(
        &world,
        options,
        &format!("{curl} -H 'Host: other.pkg.test' https://api.pkg.test"),
    );
    fronted.prints("dago: this connection is for api.pkg.test alone\n");
    let distrusted =
        world.jail_after(&format!("KEY={VALUE}"), SECRET, &format!("{curl} https://api.pkg.test"));
    assert!(distrusted.stdout.contains("does not get the secret"), "{}", distrusted.stdout);
    let asked = world.asked("get");
    assert!(asked.len() == 1 && !asked[0].contains(VALUE), "{asked:?}");
    world.jail(SECRET, "true").refuses("KEY is not set");
}

#[test]
fn a_reply_that_is_streamed_arrives_in_pieces() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let script = "at=https://api.pkg.test; curl -sSN $at/stream | { read -r line; echo $line; curl -sS $at/release; cat; }";
    with_secret(&world, "", script).ok().prints("first\nsecond\n");
}

#[test]
fn the_value_is_in_no_jail_log_snapshot_or_list_of_processes() {
    let lab = Lab::new();
    let world = World::new(&lab);
    // The other tests' value is in the environment of their own callers, which `ps` lists too.
    let digits = fastrand::u64(..);
    let value = format!("hush-{digits}");
    lab.write("keys/api", format!("{value}\r\n"));
    let settings = format!("ca_file = '{}'", lab.at("ca.crt"));
    let tier = format!(
        "sandboxes = 1\nsecrets.KEY = {{ host = 'api.pkg.test', file = '{}' }}",
        lab.at("keys/api")
    );
    let _host = world.host("a").settings(&settings).tier(&tier).start();
    world
        .bash(&format!("KEY={value} SSL_CERT_FILE=ca.crt dago sandbox create --name w {SECRET}"))
        .ok();
    world.bash("dago sandbox create --host a --name far").ok();
    let look = r#"curl -sSfo /dev/null -H "Authorization: $KEY" https://api.pkg.test || exit
                  env; cat /proc/*/{environ,cmdline} 2>/dev/null; grep -rsah -e hush- -e PRIVATE /etc /run /tmp /dev/shm ~ /.dago; true"#;
    for w in ["w", "--host a far"] {
        let mut exec = world.command(&format!("dago sandbox exec {w} -- bash -c \"$0\""));
        let seen = dago_tests::Run::run(exec.arg(look)).ok().stdout;
        assert!(
            seen.contains("KEY=dago-secret-")
                && !seen.contains(&value)
                && !seen.contains("PRIVATE KEY-")
        );
        assert_eq!(world.asked("get"), [format!("api.pkg.test / {value}")]);
        world.bash(&format!("dago sandbox snapshot {w} s")).ok();
    }
    world
        .bash(&format!("grep -rl 'hush[-]{digits}' sender a; ps axeww | grep 'hush[-]{digits}'"))
        .prints("");
    world.bash("dago send a --secret KEY=other.pkg.test -- true").refuses("not granted");
    world.bash("dago sandbox rm --host a far").ok();
}

#[test]
fn a_server_whose_certificate_is_an_authoritys_gets_no_secret_and_the_fix_is_named() {
    let lab = Lab::new();
    let world = World::with_constraints(&lab, "CA:true");
    with_secret(&world, "", "curl -sS --fail-with-body -H Authorization:$KEY https://api.pkg.test")
        .fails()
        .says("basicConstraints=CA:FALSE");
    assert_eq!(world.asked("get"), [""; 0]);
}
