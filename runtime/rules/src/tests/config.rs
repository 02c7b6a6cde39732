use super::{parse, refused};
use crate::{Config, DEFAULT_TIER, Tier};

const KEY: &str = "key = 'SHA256:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA'";

#[test]
fn there_is_always_a_default_tier_and_it_grants_nothing() {
    let absent = Config::parse("host.toml", None, "penne").unwrap();
    for config in [absent, parse("[tier.gold]\ngo = ['*']").unwrap()] {
        assert_eq!(config.tier(DEFAULT_TIER).unwrap(), &Tier::default());
    }
}

#[test]
fn each_mistake_is_named_with_its_place() {
    let review = "[tier.x]\nrelease = 'review'";
    let shop = "[service.buy]\ncommand = ['/bin/true']";
    for (text, words) in [
        ("\nmax_agent = 1", "host.toml, line 2: unknown field `max_agent`"),
        ("name = 'a b'", "is not a host name"),
        ("max_agents = 0", "max_agents must be 1 or more"),
        ("spool.max_attempts = 0", "max_attempts must be 1 or more"),
        ("[keys.ada]\nkey = 'ssh-ed25519 AAAA'", "line 2: ssh-ed25519 AAAA is not a public key"),
        (&format!("[keys.a]\n{KEY}\ntier = 'glod'"), "[keys.a]: host.toml has no [tier.glod]"),
        (&format!("[keys.a]\n{KEY}\n[keys.b]\n{KEY}"), "[keys.b] has a key that is listed twice"),
        (&format!("[authority.a]\n{KEY}\nprincipals = []"), "lists no `principals`"),
        (&format!("[authority.a]\n{KEY}\nprincipals = ['p']\ntier = 'x'"), "has no [tier.x]"),
        ("[tier.x]\nservices = ['buy']", "[tier.x]: host.toml has no [service.buy]"),
        ("[tier.x]\nshares = ['data']", "must have an absolute path"),
        ("[tier.x]\nattach = { a = 'data' }", "must have an absolute path"),
        ("[tier.x]\nattach = { '../a' = '/data' }", "is not a plain name"),
        ("[tier.x]\nseccomp = './own.json'", "must have an absolute path"),
        ("[tier.x]\nenv.DAGO_HOP = 1", "are DAGO's own"),
        (&format!("{review}\nports = ['db.lab:80']"), "remove the port db.lab:80"),
        (&format!("{review}\nservices = ['buy']\n{shop}\ncost = 1"), "what buy charges"),
        ("[service.go]\ncommand = ['/bin/true']", "one of DAGO's own"),
        ("[service.x]\ncommand = ['true']", "absolute path"),
        (&format!("{shop}\n[variable.buy]"), "both a variable and a service"),
        ("[variable.cputime]", "one of DAGO's own"),
        ("[variable.'../x']", "a name starts with a letter"),
        ("[variable.v]\ntiers = ['x']", "[variable.v]: host.toml has no [tier.x]"),
    ] {
        refused(parse(text), words);
    }
}
