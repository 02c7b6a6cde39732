//! `--root`.

use dago_tests::{Lab, Run, Running};

use crate::{busybox, debian, run, scratch, sh};

/// A mirror on loopback with the packages `jq` and `git`, and a wheel. They are the test's own, and do
/// what real ones do at their installation. Returns its port too.
fn mirror(lab: &Lab) -> (Running, String) {
    let package = r#"
        mkdir -p mirror $1/{DEBIAN,usr/bin,var/lib/$1}
        printf '#!/bin/sh\necho %s-1.0\n' $1 >$1/usr/bin/$1; chmod 755 $1/usr/bin/$1
        printf 'Package: %s\nVersion: 1.0\nArchitecture: all\nMaintainer: DAGO\nDescription: a test\n' $1 >$1/DEBIAN/control
        printf '#!/bin/sh -e\nadduser --quiet --system --group %s\nchown -R %s:%s /var/lib/%s\nchmod 2750 /var/lib/%s\n' $1 $1 $1 $1 $1 >$1/DEBIAN/postinst
        chmod 755 $1/DEBIAN/postinst; dpkg-deb --build $1 mirror/$1.deb >/dev/null
        { cat $1/DEBIAN/control; echo Filename: $1.deb; stat -c 'Size: %s' mirror/$1.deb
          echo SHA256: $(sha256sum <mirror/$1.deb | cut -c-64); echo; } >>mirror/Packages"#;
    let wheel = r"mkdir -p wheel/tiny-1.dist-info; cd wheel; echo 'print(42)' >tiny.py; cd tiny-1.dist-info; touch RECORD
        printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' >METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >WHEEL
        cd ..; /usr/bin/python3 -m zipfile -c ../mirror/tiny-1-py3-none-any.whl *";
    sh(lab, &format!("package() {{ {package}; }}; package jq; package git; {wheel}"));
    let serve = ["-u", "-m", "http.server", "--bind", "127.0.0.1", "--directory", "mirror", "0"];
    let server = lab.command("/usr/bin/python3").args(serve).start().hear(" (http");
    let port =
        server.output().split(" port ").nth(1).unwrap().split(' ').next().unwrap().to_owned();
    (server, port)
}

fn install_and_snapshot(lab: &Lab, host: &str, port: &str) {
    let w = lab
        .sandbox(&format!("{host} --name w --image debian --root --disk 2G --allow-port {port}"));
    w.exec(
        "",
        &format!("echo 'deb [trusted=yes] http://localhost:{port} ./' >/etc/apt/sources.list"),
    )
    .ok();
    w.exec("", "apt-get update && apt-get install -y jq git").ok().never_says("W:");
    w.exec("", &format!("pip install --no-index -f http://localhost:{port} tiny"))
        .ok()
        .never_says("WARNING");
    w.exec("", "useradd -m ada && tar -cf a.tar --owner=ada:1000 --group=5 -C /etc passwd && tar -xf a.tar").ok();
    lab.dago(&["sandbox", "snapshot", "w", "tools"]).ok().says("stored tools");
    w.remove().ok();
}

#[test]
fn packages_are_installed_and_a_snapshot_keeps_them() {
    let lab = Lab::new();
    let (_mirror, port) = mirror(&lab);
    debian(&lab, "sender");
    install_and_snapshot(&lab, "", &port);
    run(&lab, "--image tools", "jq --version; python3 -m tiny; id -un; ls")
        .ok()
        .prints("jq-1.0\n42\nagent\na.tar\npasswd\n");
    run(&lab, "--image tools --root", "apt-get remove -qqy git >/dev/null && id -u ada; git")
        .exits(127)
        .prints("1000\n");
    run(&lab, "--image debian", "jq").exits(127);
}

#[test]
fn the_same_works_on_a_host_that_grants_it_and_is_refused_by_name_elsewhere() {
    let lab = Lab::new();
    let (_mirror, port) = mirror(&lab);
    let tier = format!("sandboxes = 1\nimages = ['debian']\nports = [{port}]\n");
    let host = lab.host("a", &format!("{tier}root = true\ndisk = '2G'"));
    debian(&lab, "a");
    install_and_snapshot(&lab, "--host a", &port);
    lab.dago(&["send", "a", "--image", "tools", "--", "sh", "-c", "jq; id -u"])
        .ok()
        .prints("jq-1.0\n1000\n");
    host.configure("", &tier);
    for (option, words) in [("--root", "root is not granted"), ("--disk=1G", "disk is not granted")]
    {
        lab.dago(&["sandbox", "create", "--host", "a", "--image", "debian", option]).refuses(words);
        lab.dago(&["send", "a", "--image", "debian", option, "--", "true"]).refuses(words);
    }
}

#[test]
fn no_jail_changes_the_image_or_sees_anothers_changes() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    let stored = || {
        sh(&lab, "cd sender/images; find . -type f -printf '%p %m %T@ ' -exec cksum {} ';' | sort")
    };
    let (before, look) = (stored(), "cat /etc/file /etc/gone; ls /etc/dir /new; true");
    let change = "set -e; echo mine >/etc/file; rm -r /etc/gone /etc/dir; mkdir /new /etc/dir; touch /new/x; id -u";
    for disk in ["", "--disk 10M"] {
        let options = format!("--image busybox --root {disk}");
        let w = lab.sandbox(&options);
        w.command("").args(["sh", "-c", change]).run().ok().prints("0\n");
        w.command("").args(["sh", "-c", look]).run().prints("mine\n/etc/dir:\n\n/new:\nx\n");
        run(&lab, &options, look).prints("base\nbase\n/etc/dir:\nsub\n");
        w.remove().ok();
        run(&lab, &options, look).prints("base\nbase\n/etc/dir:\nsub\n");
    }
    assert_eq!(stored(), before);
    assert_eq!(scratch(&lab), "copy copy", "one for each of the jails that ran at once");
    lab.dago(&["image", "rm", "busybox"]).ok();
    assert_eq!(scratch(&lab), "");
}

#[test]
fn root_has_one_uid_one_capability_and_no_way_to_more() {
    let lab = Lab::new();
    debian(&lab, "sender");
    sh(&lab, "mkdir -m 755 data; echo open >data/open; install -m 600 data/open data/shut");
    let w = lab.sandbox("--image debian --root --share data:/data");
    let map = w.exec("", "cat /proc/self/uid_map").ok();
    assert_eq!(
        Vec::from_iter(map.stdout.split_whitespace()),
        ["0", &map.report["uid"].to_string(), "1"]
    );
    assert!(map.report["uid"].as_u64() > Some(65535));
    w.exec(
        "",
        "grep -E '^(Cap(Eff|Bnd|Amb)|NoNew)' /proc/self/status | cut -f2 | xargs printf '%d '",
    )
    .prints("2 2 0 1 ");
    w.exec("", "cat /data/open && python3 -c 'import socket; socket.socket().bind((\"\", 80))'")
        .ok();
    for attempt in [
        "mount -t tmpfs none /mnt || python3 -c 'import ctypes; exit(ctypes.CDLL(None).mount(b\"x\", b\"/mnt\", b\"tmpfs\", 0, 0))'",
        "unshare --user true || unshare --net true || unshare --mount true",
        "python3 -c 'import socket; socket.socket(socket.AF_INET, socket.SOCK_RAW, 1)'",
        "mknod /device c 1 1",
        "chroot / true",
        "cat /data/shut",
        "touch /data/new",
        "echo >/dago/dago-shim",
        "cat /proc/1/environ || ls /proc/1/root/",
        "echo 1 >/proc/sys/kernel/shmmni",
        "echo 5 >/proc/sys/user/max_user_namespaces",
    ] {
        w.exec("", attempt).fails();
    }
}

#[test]
fn the_host_image_is_refused_with_the_way_to_one_that_works() {
    run(&Lab::new(), "--root", "true").refuses("dago image pull");
}

#[test]
fn an_agent_may_be_root_and_roots_changes_count_toward_its_limits() {
    let lab = Lab::new();
    busybox(&lab, "sender");
    lab.write("a/agent.toml", "root = true");
    lab.agent("a", "touch /etc/new && result $(id -u)");
    lab.dago_run(&["--image", "busybox", "a"]).refuses("--root");
    lab.dago_run(&["--image", "busybox", "--root", "a"]).ok().prints("0\n");
    let fill = "head -c 8000000 /dev/zero | tee /a >/b";
    run(&lab, "--image busybox --root --storage 10M", &format!("{fill}; cp /b /c"))
        .fails()
        .says("No space left");
    run(&lab, "--image busybox --root --disk 10M", fill).exits(137).reports("reason", "disk");
    run(
        &lab,
        "--image busybox --root --disk 10M",
        "exec 3>/a 4>/b; rm /a /b; for n in 3 4; do head -c 8000000 /dev/zero >&$n; done; sleep 60",
    )
    .reports("reason", "disk");
}
