//! codex-toys has renamed its methods twice. We use 0.139's names, and they are translated here.

use std::borrow::Cow;

const RENAMED: [(&str, &str); 3] =
    [("deferred.", "dispatch."), ("automation.", "workflow."), ("toybox.status", "runtime.status")];

/// The name under which `advertised` offers `method`, if it does.
pub(super) fn translate<'a>(method: &'a str, advertised: &[String]) -> Option<Cow<'a, str>> {
    let renamed = RENAMED.iter().flat_map(|&(old, new)| [(old, new), (new, old)]);
    let others = renamed
        .filter_map(|(from, to)| Some(Cow::from(format!("{to}{}", method.strip_prefix(from)?))));
    let mut names = std::iter::once(Cow::from(method)).chain(others);
    names.find(|name| advertised.iter().any(|offered| offered == name))
}

/// The releases of codex-toys that advertise these methods. It reports no version of its own.
pub(super) fn release(advertised: &[String]) -> &'static str {
    let offers = |method: &str| advertised.iter().any(|offered| offered == method);
    if offers("runtime.status") {
        "0.140.15+"
    } else if offers("dispatch.list") {
        "0.140"
    } else {
        "0.139"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_method_goes_by_the_name_that_is_advertised() {
        let advertised = ["dispatch.list", "automation.run", "runtime.status"].map(str::to_owned);
        for (method, name) in [
            ("deferred.list", Some("dispatch.list")),
            ("dispatch.list", Some("dispatch.list")),
            ("workflow.run", Some("automation.run")),
            ("toybox.status", Some("runtime.status")),
            ("delegation.list", None),
        ] {
            assert_eq!(translate(method, &advertised).as_deref(), name);
        }
    }
}
