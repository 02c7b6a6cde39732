//! A host behind a company's proxy.

use dago_tests::Lab;

use crate::{WEB, World};

#[test]
fn the_host_goes_through_the_proxy_of_its_environment_or_its_settings() {
    let lab = Lab::new();
    let world = World::new(&lab);
    // The proxy reaches its own machine, whatever the name.
    let (proxy, proxied) = ("HTTPS_PROXY=http://me:pw@10.9.0.2:3128", "127.0.0.1\n");
    let fetch = |before: &str, name: &str| {
        world.jail_after(
            before,
            WEB,
            &format!("env | grep -i proxy; curl -sS https://{name}.pkg.test"),
        )
    };
    fetch(proxy, "api").ok().prints(proxied);
    assert_eq!(world.asked("connect"), ["api.pkg.test:443 Basic bWU6cHc="]);
    fetch(proxy, "unknown").ok().prints(proxied);
    fetch(proxy, "barred").fails().says("the proxy fails").says("403").never_says(":pw");
    fetch(proxy, "guarded").fails().says("407").says("check the USER:PASSWORD@");
    world.asked("connect");
    fetch(proxy, "inner").fails().says("no public address");
    fetch(&format!("{proxy} NO_PROXY=a.test,.pkg.test"), "api").ok().prints("203.0.113.2\n");
    let through = |options: &str, script: &str| world.jail_after(proxy, options, script);
    through("--allow-port inner.pkg.test:80", "curl -sS inner.pkg.test").ok().prints("10.9.0.2\n");
    through("--allow-port *:80", "curl -sS intranet wiki.internal 3405803778.test.0x1")
        .fails()
        .prints("");
    assert_eq!(world.asked("connect"), [""; 0]);
    fetch("HTTPS_PROXY=socks5://a:1", "api").refuses("HTTPS_PROXY");

    let settings = "proxy = 'http://inner.pkg.test:3128'\nno_proxy = 'files.pkg.test'";
    let _host = world.host("a").settings(settings).tier("ports = ['*.pkg.test:80']").start();
    world
        .bash("dago send a -- curl -sS api.pkg.test files.pkg.test")
        .ok()
        .prints("127.0.0.1\n203.0.113.3\n");
}
