//! Real programs give the same output in a jail as outside. Their scripts are in programs/.

use std::net::{TcpListener, TcpStream};

use dago_tests::{Lab, Run, until};

use crate::fixtures::{certificate, sh};

#[track_caller]
fn compare(profiles: &[&str], script: &str) {
    let (lab, script) = (Lab::new(), format!("set -e\n{script}"));
    let path = lab.jail(&[], "echo $PATH").line();
    let mut outside = lab.command("bash");
    outside.env("PATH", path).env("HOME", lab.path("")).args(["-c", &script]);
    let outside = outside.run().ok().stdout;
    assert!(!outside.is_empty());
    for profile in profiles {
        lab.jail(&["--seccomp", profile], &script).ok().prints(&outside);
    }
}

macro_rules! behave_as_outside {
    ($($test:ident: $file:literal under $profiles:expr,)+) => {$(
        #[test]
        fn $test() {
            compare($profiles, include_str!(concat!("programs/", $file)));
        }
    )+};
}

const BOTH: &[&str] = &["default", "strict"];

behave_as_outside! {
    pipelines_devices_and_temporary_folders: "shell.sh" under BOTH,
    users_alternatives_time_zones_and_locales: "names.sh" under BOTH,
    signals_and_terminals: "signals.sh" under BOTH,
    python_with_numpy: "python.sh" under BOTH,
    perl: "perl.sh" under BOTH,
    tcl: "tcl.sh" under BOTH,
    node: "node.sh" under &["default"],
    java: "java.sh" under BOTH,
    node_and_java_copy_files: "copies.sh" under BOTH,
    gcc_and_make: "gcc.sh" under BOTH,
    git: "git.sh" under BOTH,
    sqlite: "sqlite.sh" under BOTH,
    pdflatex: "latex.sh" under BOTH,
    php_with_its_extensions: "php.sh" under BOTH,
    ruby_lua_prolog_and_lisp: "scripts.sh" under &["default"],
    pascal: "pascal.sh" under BOTH,
    groff_and_graphviz: "drawing.sh" under BOTH,
    fakeroot_and_the_ids_of_others: "fakeroot.sh" under &["default"],
}

#[test]
fn no_signal_starts_ignored_or_blocked_whatever_the_caller_has() {
    let lab = Lab::new();
    let under = |jail: &str| {
        let look = "grep -cE '^Sig(Blk|Ign):.0{16}$' /proc/self/status";
        lab.bash(&format!("env --ignore-signal=HUP,PIPE --block-signal=USR1 {jail} {look}"))
    };
    under("").prints("0\n");
    under("dago-run --").prints("2\n");
}

#[test]
fn curl_speaks_tls_to_an_allowed_port() {
    let lab = Lab::new();
    certificate(&lab, "DNS:localhost");
    lab.write("page", "served\n");
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let serve = format!("s_server -quiet -WWW -cert tls.crt -key tls.key -accept {address}");
    let _server = lab.command("openssl").args(serve.split(' ')).start();
    until("openssl listened", || TcpStream::connect(address).is_ok());

    // The first try fails with 60, for a stranger's certificate, and not with 77, for no roots.
    let port = address.port().to_string();
    let url = format!("https://localhost:{port}/page");
    let script = format!("curl -s {url}; echo $?; curl -s --cacert tls.crt {url}");
    lab.bash(&script).prints("60\nserved\n");
    for profile in BOTH {
        let options = ["--allow-port", &port, "--in", "tls.crt", "--seccomp", profile];
        lab.jail(&options, &script).prints("60\nserved\n");
    }
}

#[test]
fn runtimes_size_themselves_for_the_jail_and_not_for_the_machine() {
    let lab = Lab::new();
    let script = r"
        nproc; /usr/bin/python3 -c 'import os; print(os.cpu_count())'
        java -XshowSettings:system -version 2>&1 | sed -n 's/.*Effective CPU Count: //p'
        java -XX:+PrintFlagsFinal -version | awk '/ MaxHeapSize/ {print $4 / 2^20}'
        node -p 'process.constrainedMemory() / 2 ** 20'
        cat /sys/fs/cgroup/{cpu,memory}.max";
    lab.jail(&["--cpu", "0.5", "--memory", "1G"], script)
        .prints("1\n1\n1\n256\n1024\n50000 100000\n1073741824\n");
    let all = sh(&lab, "nproc");
    lab.jail(&["--cpu", &all, "--memory", "2G"], script)
        .prints(&format!("{all}\n{all}\n{all}\n512\n2048\n{all}00000 100000\n2147483648\n"));
    lab.jail(&[], "echo max >/sys/fs/cgroup/memory.max").fails().says("Read-only");
    lab.jail(&["--env", "OMP_NUM_THREADS=3"], "nproc").prints("3\n");
}

#[test]
fn the_hosts_keys_accounts_and_tool_settings_stay_outside() {
    let lab = Lab::new();
    for path in [
        "/etc/ssl/private",
        "/etc/ssh",
        "/etc/shadow",
        "/etc/apt",
        "/var/lib/dpkg",
        "/sys/class/net",
    ] {
        lab.bash(&format!("test -e {path}")).ok();
        lab.jail(&[], &format!("test -e {path}")).exits(1);
    }
    lab.jail(&[], "find /etc/ ! -type l ! -readable").ok().prints("");
}

#[test]
fn javas_management_password_is_hidden_though_its_folder_shows() {
    let lab = Lab::new();
    lab.write("management/jmxremote.password", "secret");
    lab.write("management/jmxremote.access", "public");
    // Put there in a mount namespace of the test's own.
    let script = "set -- /etc/java-*/management; mount --bind management $1
                  setpriv --no-new-privs dago-run -- cat $1/jmxremote.{access,password}";
    let unshare = ["--map-current-user", "--keep-caps", "--mount", "bash", "-ec", script];
    lab.command("unshare").args(unshare).run().ok().prints("public");
}

#[test]
fn php_gets_the_hosts_extensions_and_none_of_its_other_settings() {
    let lab = Lab::new();
    lab.write("cli/php.ini", "mysqli.default_pw = secret\n");
    lab.write("cli/conf.d/20-a.ini", "extension = ctype.so\r\nmysqli.default_pw = secret\r\n");
    let script = "mount --bind cli /etc/php/*/cli
                  setpriv --no-new-privs dago-run -- sh -c 'php -m; grep -Rs default_pw /etc'";
    let unshare = ["--map-current-user", "--keep-caps", "--mount", "bash", "-ec", script];
    lab.command("unshare").args(unshare).run().says("ctype").never_says("secret");
}

#[test]
fn tool_settings_under_usr_are_hidden_though_their_folder_shows() {
    let lab = Lab::new();
    lab.write("local/etc/npmrc", "secret");
    lab.write("local/linked", "secret");
    lab.write("local/etc/other", "public");
    let script = "ln -s /usr/local/linked local/etc/gitconfig; mount --bind local /usr/local
                  setpriv --no-new-privs dago-run -- cat /usr/local/etc/{npmrc,gitconfig,other}";
    let unshare = ["--map-current-user", "--keep-caps", "--mount", "bash", "-ec", script];
    lab.command("unshare").args(unshare).run().ok().prints("public");
}
