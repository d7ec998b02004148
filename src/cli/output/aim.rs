//! Makes the commands in a hint ready to run. The layers below name a command, but cannot know how
//! the user chose its hosts; and without them it would act on this machine.

use regex::{Captures, Regex};

use crate::protocol::Fault;
use crate::text::quote_all;

#[derive(Clone, Default)]
pub struct Aim {
    /// The arguments that choose the hosts.
    pub hosts: Vec<String>,
    pub job: Option<String>,
}

impl Aim {
    pub fn at(&self, text: &str) -> String {
        if !text.contains("`codex-fleet ") {
            return text.to_owned();
        }
        let commands = Regex::new(r"`codex-fleet (\w+(?: [\w-]+)?)([^`]*)`( on these hosts)?");
        let aimed = |found: &Captures| {
            let (name, rest) = (&found[1], &found[2]);
            let lacks_job = rest.is_empty() || rest.starts_with(" --");
            match (name.split(' ').next().unwrap_or_default(), &self.job) {
                ("job", Some(job)) if lacks_job && name != "job list" => {
                    format!("`codex-fleet {name} {job}{rest}`")
                }
                (first, _) if !self.hosts.is_empty() && takes_hosts(first, name) => {
                    format!("`codex-fleet {} {name}{rest}`", quote_all(&self.hosts))
                }
                _ => found[0].to_owned(),
            }
        };
        commands.expect("it is valid").replace_all(text, aimed).into_owned()
    }

    pub fn fault(&self, fault: Fault) -> Fault {
        Fault { hint: fault.hint.map(|hint| self.at(&hint)), ..fault }
    }
}

fn takes_hosts(first: &str, name: &str) -> bool {
    ["preflight", "install", "deferred", "delegate", "workspace"].contains(&first)
        || ["hosts trust", "hosts list", "job list"].contains(&name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_gets_what_it_lacks_and_nothing_else() {
        let aim = Aim { hosts: vec!["-H".into(), "a*".into()], job: Some("k7".into()) };
        for (hint, aimed) in [
            ("run `codex-fleet install` on these hosts.", "run `codex-fleet -H 'a*' install`."),
            ("`codex-fleet deferred pull x`", "`codex-fleet -H 'a*' deferred pull x`"),
            ("`codex-fleet job wait`", "`codex-fleet job wait k7`"),
            ("`codex-fleet job retry --rerun`", "`codex-fleet job retry k7 --rerun`"),
            ("`codex-fleet job list`", "`codex-fleet -H 'a*' job list`"),
        ] {
            assert_eq!(aim.at(hint), aimed);
            assert_eq!(Aim::default().at(hint), hint);
        }
        for whole in ["job show other", "-H all job list", "hosts import FILE"] {
            let hint = format!("`codex-fleet {whole}`");
            assert_eq!(aim.at(&hint), hint);
        }
    }
}
