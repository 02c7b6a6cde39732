//! The JSON of `dago doctor` and `dago host check`.

use serde_json::Value;

use crate::Ran;

pub struct Findings(Vec<Value>);

impl Ran {
    /// The exit status must agree with them.
    #[track_caller]
    pub fn findings(self) -> Findings {
        let (status, all) = (self.status, self.json());
        let checks = all["checks"].as_array().unwrap().clone();
        let has_failed = checks.iter().any(|one| one["state"] == "failed");
        assert_eq!((status, &all["ok"]), (has_failed.into(), &(!has_failed).into()), "{all:#}");
        Findings(checks)
    }
}

impl Findings {
    /// The causes of those in `state`, in order.
    pub fn causes(&self, state: &str) -> Vec<&str> {
        let found = self.0.iter().filter(|one| one["state"] == state);
        found.map(|one| one["cause"].as_str().unwrap_or_default()).collect()
    }

    /// The first `check` that is in `state`.
    #[track_caller]
    pub fn get(&self, check: &str, state: &str) -> &Value {
        let found = self.0.iter().find(|one| one["check"] == check && one["state"] == state);
        found.unwrap_or_else(|| panic!("{check} is not {state} in {:#}", Value::from(&*self.0)))
    }

    /// Just one has failed: `check`, for `cause`, and its fix has `fix`. Returns what a run says.
    #[track_caller]
    pub fn only_failure(&self, check: &str, cause: &str, fix: &str) -> String {
        assert_eq!(self.causes("failed"), [cause], "{:#}", Value::from(&*self.0));
        let found = self.get(check, "failed");
        let [what, told] = ["detail", "fix"].map(|key| found[key].as_str().unwrap());
        assert!(told.contains(fix), "{found:#}");
        format!("{what}; {told}")
    }
}
