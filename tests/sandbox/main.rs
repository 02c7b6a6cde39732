//! `dago sandbox`. Most tests run three times: on this machine, on a host, and through a plain login.

use dago_tests::{Host, Lab, Sandbox};

/// Makes a test of each function, for each [`Way`].
macro_rules! every_way {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::Way;

            #[test]
            fn here() {
                Way::Here.run(super::$test);
            }

            #[test]
            fn on_a_host() {
                Way::Host.run(super::$test);
            }

            #[test]
            fn through_a_login() {
                Way::Login.run(super::$test);
            }
        }
    )*};
}

mod copies;
mod hosts;
mod life;
mod protocol;
mod streams;
mod verdicts;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Here,
    Host,
    Login,
}

/// Where a test makes its sandboxes.
struct Place<'a> {
    lab: &'a Lab,
    way: Way,
    host: Option<Host<'a>>,
}

impl Way {
    fn run(self, test: fn(&Place)) {
        let lab = Lab::new();
        let host = match self {
            Self::Here => None,
            Self::Host => Some(lab.host("far", "sandboxes = 20")),
            Self::Login => {
                let home = lab.folder("far-home");
                let settings = format!("ForceCommand none\nSetEnv HOME={}", home.display());
                Some(lab.build_host("far").sshd(&settings).start())
            }
        };
        test(&Place { lab: &lab, way: self, host });
    }
}

impl<'a> Place<'a> {
    /// What `create` needs to get there.
    fn options(&self) -> &'static str {
        match self.way {
            Way::Here => "",
            Way::Host => "--host far",
            Way::Login => "--host far --bootstrap",
        }
    }

    #[track_caller]
    fn create(&self, options: &str) -> Sandbox<'a> {
        self.lab.sandbox(&format!("{} {options}", self.options()))
    }
}

/// The names that `dago sandbox ls` shows.
#[track_caller]
fn names(lab: &Lab, options: &str) -> Vec<String> {
    let listing = lab.bash(&format!("dago sandbox ls --json {options}")).json();
    listing.as_array().unwrap().iter().map(|one| one["name"].as_str().unwrap().into()).collect()
}
