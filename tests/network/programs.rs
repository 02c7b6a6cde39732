//! Unchanged programs, through a pattern. The index redirects each request to a second name.

use dago_tests::{Lab, project};

use crate::{WEB, World};

#[test]
fn pip_npm_git_and_curl_fetch_over_tls() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let make = r#"set -e; mkdir -p site/simple/tiny wheel/tiny-1.dist-info package; echo page >site/page
        (cd wheel; echo 'print("pip")' >tiny.py; cd tiny-1.dist-info; touch RECORD
         printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' >METADATA
         printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >WHEEL
         cd ..; python3 -m zipfile -c ../site/simple/tiny/tiny-1-py3-none-any.whl *)
        about='"name": "tiny", "version": "1.0.0"'
        echo "{$about}" >package/package.json; echo 'console.log("npm")' >package/index.js; tar -czf site/tiny.tgz package
        echo '{"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
            {'"$about"', "dist": {"tarball": "https://index.pkg.test/tiny.tgz"}}}}' >site/tiny
        git init -q work; cd work; echo git >file; git add file; git -c user.name=a -c user.email=a@a commit -qm a
        git clone -q --bare . ../site/r.git; git -C ../site/r.git update-server-info"#;
    lab.bash(make).ok();
    let fetch = "set -e; at=https://index.pkg.test; export NODE_EXTRA_CA_CERTS=/ca.crt GIT_SSL_CAINFO=/ca.crt
        python3 -m pip install -q --cert /ca.crt --index-url $at/simple --target . tiny; python3 -m tiny
        npm install --silent --no-audit --cafile /ca.crt --registry $at tiny; node -e 'require(`tiny`)'
        git clone -q $at/r.git; cat r/file; curl -sSL $at/page";
    world.jail(WEB, fetch).ok().prints("pip\nnpm\ngit\npage\n");
}

#[test]
fn apt_installs_a_package() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let make = r"set -e; mkdir -p tiny/{DEBIAN,usr/share}; echo apt >tiny/usr/share/tiny
        printf 'Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: DAGO\nDescription: a test\n' | tee site/Packages >tiny/DEBIAN/control
        dpkg-deb --build tiny site/tiny.deb; cd site
        printf 'Filename: tiny.deb\nSize: %s\nSHA256: %.64s\n' $(stat -c %s tiny.deb) $(sha256sum <tiny.deb | cut -c-64) >>Packages";
    lab.bash(make).ok();
    lab.dago(&["image", "import", project("debian.tar").to_str().unwrap()]).ok();
    let install = "echo 'deb [trusted=yes] http://index.pkg.test ./' >/etc/apt/sources.list
                   (apt-get update && apt-get install -y tiny) >&2 && cat /usr/share/tiny";
    world
        .jail("--image debian --root --disk 1G --allow-port *.pkg.test:80", install)
        .ok()
        .prints("apt\n");
}

#[test]
fn each_kind_of_resolver_finds_an_allowed_name_and_no_other() {
    let lab = Lab::new();
    let world = World::new(&lab);
    let c = r#"#include <netdb.h>
        int main(int count, char **words) {
            struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM};
            int error = getaddrinfo(words[1], "80", &hints, &found);
            if (error) return error == EAI_NONAME ? 3 : 1;
            return connect(socket(found->ai_family, SOCK_STREAM, 0), found->ai_addr, found->ai_addrlen);
        }"#;
    let go = r#"package main
        import ("errors"; "net"; "os")
        func main() {
            var why *net.DNSError
            _, err := net.Dial("tcp", os.Args[1] + ":80")
            if errors.As(err, &why) && why.IsNotFound { os.Exit(3) } else if err != nil { panic(err) }
        }"#;
    let java = r#"class Dial { public static void main(String[] words) throws Exception {
        try { new java.net.Socket(words[0], 80); } catch (java.net.UnknownHostException e) { System.exit(3); } } }"#;
    // The first goes through the C library, and the second through Node's own resolver.
    let node = r#"const [name, dns] = [process.argv[2], require("dns").promises];
        Promise.allSettled([dns.lookup(name), dns.resolve4(name)]).then(([one, other]) => {
            if (one.reason?.code == "ENOTFOUND" && other.reason?.code == "ENOTFOUND") process.exit(3);
            require("assert").equal(one.value.address, other.value[0]);
            require("net").connect(80, name, () => process.exit(0));
        })"#;
    for (name, text) in [("dial.c", c), ("dial.go", go), ("Dial.java", java), ("dial.js", node)] {
        lab.write(&format!("p/{name}"), text);
    }
    let build = "set -e; export GOCACHE=$PWD/cache; cd p; gcc dial.c -o glibc; musl-gcc -static dial.c -o musl; go build -o go dial.go; javac Dial.java";
    lab.bash(build).ok();
    for program in
        ["p/glibc", "p/musl", "GODEBUG=netdns=go p/go", "java -cp p Dial", "node p/dial.js"]
    {
        let script = format!("{program} api.pkg.test; echo $?; {program} other.test; echo $?");
        world.jail("--allow-port *.pkg.test:80 --in p", &script).ok().prints("0\n3\n");
    }
}
