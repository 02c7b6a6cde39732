//! Builds each tier's jail and reads its shares, for `dago doctor` and `dago host check` alike.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use dago_common::grants::Share;
use dago_common::units::Span;
use dago_jail::diagnosis::{Cause, ways_to_share};
use dago_rules::{Terms, Tier};

use super::findings::Findings;
use super::trial::Trials;
use crate::Host;
use crate::admission::Admission;
use crate::disclosure::ForOwner;

/// How long a share is searched for files that the agent can't read.
const SEARCH_TIME: Span = Span::seconds(2);

/// Each share is tried by itself, so that one does not hide the next.
/// Returns the terms of the tiers that can be admitted to.
pub(super) fn examine(host: &Host, trials: &Trials, findings: &mut Findings) -> Vec<Terms> {
    let (mut tried, mut plans) = (BTreeSet::new(), Vec::new());
    for (name, tier) in host.config.tiers().filter(|_| host.config.exists) {
        let mut admission = match Admission::of_tier(host, tier) {
            Ok(admission) => admission,
            Err(why) => {
                findings.on("tier").of(name).fail(ForOwner::opened(why));
                continue;
            }
        };
        let jail = &mut admission.plan.jail;
        let mut shares = jail.shares.iter().chain(&jail.attachable).map(|one| &one.share);
        let mut are_readable = true;
        for one in
            shares.by_ref().filter(|one| tried.insert((one.source.clone(), tier.keep_groups)))
        {
            are_readable &= share(one, tier.keep_groups, trials, findings);
        }
        if !are_readable {
            (jail.shares, jail.attachable) = Default::default();
        }
        let built = trials.build(jail).map(|()| match are_readable {
            true => "its limits, shares, image and rules are sound, and its jail was built",
            false => "its jail was built, without its shares",
        });
        findings.on("tier").of(name).judge(check_review(tier).and(built));
        plans.push(admission.terms);
    }
    plans
}

/// Returns whether a jail can have it.
fn share(share: &Share, keep_groups: bool, trials: &Trials, findings: &mut Findings) -> bool {
    let (source, place) = (&share.source, "/share");
    let granted = Tier {
        shares: vec![Share { place: Some(place.into()), ..share.clone() }],
        keep_groups,
        wall_time: Some(SEARCH_TIME),
        ..Tier::default()
    };
    let search = ["find", place, "!", "-type", "l", "!", "-readable", "-print", "-quit"];
    let check = findings.on("share").of(source.display());
    let trial = match trials.run(&granted, &search) {
        Ok(trial) => trial,
        Err(why) => {
            let is_closed = why.to_string().contains("may not read");
            let cause = if is_closed { Cause::UnreadableShare } else { Cause::Unclassified };
            check.fail(cause.unless_known(why));
            return false;
        }
    };
    match trial.stdout.trim_end().strip_prefix(place) {
        Some(closed) => check.warn(Cause::UnreadableShare.told(
            format!("the agent's UID may not read {}{closed}", source.display()),
            format!("if it should, {}", ways_to_share(source)),
        )),
        None if trial.report.exit_status == 0 => check.pass("the agent can read all of it"),
        None => check.pass("the agent can read it, as far as it was searched"),
    }
    true
}

/// A host still starts with such a tier, and refuses what these would allow.
fn check_review(tier: &Tier) -> Result<()> {
    let has_sandboxes = tier.sandboxes.is_some_and(|most| most > 0);
    for (is_granted, key) in
        [(!tier.go.is_empty(), "go"), (!tier.mail.is_empty(), "mail"), (has_sandboxes, "sandboxes")]
    {
        ensure!(
            !is_granted || !tier.is_reviewed(),
            "with release = \"review\" nothing leaves before review, so `{key}` can never be used; remove one of the two"
        );
    }
    Ok(())
}
