//! Which image and which seccomp profile a visit gets.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use wildmatch::WildMatch;

use super::Home;
use crate::agent::Settings;
use crate::image::{Image, Name};
use crate::jail::{Filter, Profile};

/// `None` is `host`. The grant is checked first, so a refusal does not tell what the store holds.
pub(super) fn image(
    home: &Home,
    granted: &Settings,
    asked: &Settings,
) -> Result<Option<Arc<Image>>> {
    ensure!(asked.images.is_empty(), "`images` is a key of tiers; an agent asks for one `image`");
    let usual = granted.image.clone().unwrap_or_else(Name::host);
    let name = asked.image.as_ref().unwrap_or(&usual);
    let listed = |pattern: &String| WildMatch::new(pattern).matches(name.as_str());
    ensure!(
        *name == usual || granted.images.iter().any(listed),
        "the agent asks for the image \"{name}\", which is not granted; that takes --image, or \
         `images` in the tier"
    );
    (!name.is_host()).then(|| home.images().open(name).map(Arc::new)).transpose()
}

/// A request can only narrow what is granted, and never makes us open a file.
pub(super) fn seccomp(granted: &Settings, asked: &Settings) -> Result<(Profile, Vec<Filter>)> {
    let granted = granted.seccomp.as_ref().unwrap_or(&Profile::Default);
    let profiles = match (granted, &asked.seccomp) {
        (_, None) => vec![granted],
        (_, Some(Profile::File(_))) => bail!(
            "an agent may ask for the seccomp profile default or strict, but not for a file; that \
             takes `seccomp` in the tier, or --seccomp on dago-run"
        ),
        (Profile::Strict, Some(Profile::Default)) => bail!(
            "the agent asks for seccomp = default, and strict is granted; ask for strict, or change \
             `seccomp`"
        ),
        // Nobody can say which is stricter, so both hold. Ours lets another be loaded after it.
        (Profile::File(_), Some(shipped)) => vec![shipped, granted],
        (_, Some(shipped)) => vec![shipped],
    };
    let filters = profiles.iter().map(|profile| profile.filter()).collect::<Result<_>>()?;
    Ok((profiles[profiles.len() - 1].clone(), filters))
}
