//! Parses a `-H` pattern and applies it to a list of hosts. A pattern has `all`, names, groups, globs
//! and ranges, joined by `,` (union), `,&` (intersection) and `,!` (exclusion).

use std::collections::BTreeSet;

use indexmap::{IndexMap, IndexSet};
use wildmatch::WildMatch;

use super::error::quoted;
use super::{ALL, Host, HostName, InventoryError, MAX_HOSTS, fold_names, range};

/// The names of the hosts that `pattern` selects, in the order of `hosts`.
pub fn select_by_pattern(pattern: &str, hosts: &[Host]) -> Result<Vec<HostName>, InventoryError> {
    let names = fold_names(hosts.iter().map(|host| host.name.as_str()));
    let members =
        hosts.iter().map(|host| (host.name.as_str(), host.groups.iter().map(String::as_str)));
    let scope = PatternScope::new(members, format!("among {}", crate::text::one_line(&names, 80)));
    let picked = pattern.parse::<HostPattern>()?.pick(&scope)?;
    Ok(picked.into_iter().map(|index| hosts[index].name.clone()).collect())
}

/// The order of the terms does not matter: unions come first, then intersections, then exclusions.
pub(super) struct HostPattern {
    terms: IndexSet<PatternTerm>,
}

pub(super) struct PatternScope<'a> {
    hosts: Vec<&'a str>,
    /// Maps the name of each host and group to indexes into `hosts`.
    names: IndexMap<&'a str, Vec<usize>>,
    /// `all` and globs match only this many hosts, counted from the first.
    listed_count: usize,
    /// Ends an error message, as in `in fleet.toml`.
    location: String,
}

impl<'a> PatternScope<'a> {
    /// Each of `members` is a host's name and its groups.
    pub fn new(
        members: impl ExactSizeIterator<Item = (&'a str, impl Iterator<Item = &'a str>)>,
        location: String,
    ) -> Self {
        let mut names: IndexMap<_, Vec<_>> = IndexMap::with_capacity(members.len());
        let mut hosts = Vec::with_capacity(members.len());
        for (host, groups) in members {
            for name in groups.chain([host]) {
                names.entry(name).or_default().push(hosts.len());
            }
            hosts.push(host);
        }
        Self { listed_count: hosts.len(), hosts, names, location }
    }

    pub fn with_groups(mut self, groups: impl Iterator<Item = &'a str>) -> Self {
        for group in groups {
            self.names.entry(group).or_default();
        }
        self
    }

    /// Appends a host that only its exact name selects, unless that name is taken.
    pub fn with_unlisted(mut self, name: &'a str) -> Self {
        if !self.names.contains_key(name) {
            self.names.insert(name, vec![self.hosts.len()]);
            self.hosts.push(name);
        }
        self
    }

    /// The hosts that have exactly this name, or are in this group.
    pub fn named(&self, word: &str) -> &[usize] {
        self.names.get(word).map_or(&[], Vec::as_slice)
    }

    fn find(&self, word: &str) -> Option<Vec<usize>> {
        if word == ALL {
            Some((0..self.listed_count).collect())
        } else if is_glob(word) {
            let glob = WildMatch::new(word);
            let found: Vec<_> =
                (0..self.listed_count).filter(|index| glob.matches(self.hosts[*index])).collect();
            (!found.is_empty()).then_some(found)
        } else {
            self.names.get(word).cloned()
        }
    }

    fn unknown_words_error(&self, words: &[&str]) -> InventoryError {
        let word = words[0];
        let location = &self.location;
        let shown = quoted(&fold_names(words.iter().copied()));
        let error = InventoryError::new(if is_glob(word) {
            format!("no host matches {shown} {location}")
        } else {
            format!("no host or group {shown} {location}")
        });
        if word.contains(['&', '!', ' ', ';']) {
            error.with_hint("put a comma between terms, as in 'gpu,web,&prod,!gpu03'")
        } else if words.len() > 1 || is_glob(word) {
            error
        } else {
            // "gpu-7" is as few edits from "gpu-1" as from "gpu-07", so prefer the same number.
            let names = || self.names.keys().copied().chain([ALL]);
            let unpadded = without_padding(word);
            match names().find(|name| without_padding(name) == unpadded) {
                Some(name) => error.with_hint(format!("did you mean {name:?}?")),
                None => error.suggest(word, names()),
            }
        }
    }
}

impl HostPattern {
    /// The indexes of the hosts of `scope` that are picked. Picking none is an error.
    pub fn pick(&self, scope: &PatternScope) -> Result<BTreeSet<usize>, InventoryError> {
        let terms = |operator| self.terms.iter().filter(move |term| term.operator == operator);
        let mut picked = BTreeSet::new();
        if terms(SetOperator::Union).next().is_none() {
            picked.extend(0..scope.listed_count);
        }
        for term in terms(SetOperator::Union) {
            picked.extend(term.find(scope)?);
        }
        for term in terms(SetOperator::Intersection) {
            let found = term.find(scope)?;
            picked.retain(|index| found.contains(index));
        }
        for term in terms(SetOperator::Exclusion) {
            term.find(scope)?.iter().for_each(|index| _ = picked.remove(index));
        }
        if picked.is_empty() {
            return Err(format!("the pattern leaves no host {}", scope.location).into());
        }
        Ok(picked)
    }

    /// Every name and glob in the pattern, with `all` if the pattern implies it.
    pub fn words(&self) -> impl Iterator<Item = &str> {
        let has_union = self.terms.iter().any(|term| term.operator == SetOperator::Union);
        let words = self.terms.iter().flat_map(|term| &term.words).map(String::as_str);
        words.chain((!has_union).then_some(ALL))
    }

    /// The names that the pattern includes one by one, and not through a range.
    pub fn explicit_names(&self) -> impl Iterator<Item = &str> {
        self.terms.iter().filter_map(|term| match (term.operator, term.words.as_slice()) {
            (SetOperator::Union, [word]) => Some(word.as_str()),
            _ => None,
        })
    }
}

impl std::str::FromStr for HostPattern {
    type Err = InventoryError;

    fn from_str(pattern: &str) -> Result<Self, InventoryError> {
        let mut terms = IndexSet::new();
        let mut names = 0;
        let mut globs = 0;
        for term in range::split_terms(pattern).map(str::trim) {
            let (operator, word) = match term.split_at_checked(1) {
                Some(("&", word)) => (SetOperator::Intersection, word.trim_start()),
                Some(("!", word)) => (SetOperator::Exclusion, word.trim_start()),
                _ => (SetOperator::Union, term),
            };
            // An empty term is usually an unset shell variable, and `,!x` would select nearly every host.
            if word.is_empty() {
                let message = format!("the pattern {} has an empty term", quoted(pattern));
                let hint = "name a host, a group or \"all\"";
                return Err(InventoryError::new(message).with_hint(hint));
            }
            let words = range::expand(word)?;
            names += words.len();
            globs += if is_glob(word) { words.len() } else { 0 };
            if names > MAX_NAMES || globs > MAX_GLOBS {
                let limit = format!("{MAX_NAMES} names or {MAX_GLOBS} globs");
                return Err(format!("the pattern stands for more than {limit}").into());
            }
            terms.insert(PatternTerm { operator, words });
        }
        Ok(Self { terms })
    }
}

/// Enough to name every host and then exclude each.
const MAX_NAMES: usize = 2 * MAX_HOSTS;

/// Each glob is tried on each host.
const MAX_GLOBS: usize = 1000;

#[derive(PartialEq, Eq, Hash)]
struct PatternTerm {
    operator: SetOperator,
    words: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum SetOperator {
    Union,
    Intersection,
    Exclusion,
}

impl PatternTerm {
    /// A word that matches nothing is an error, or a mistyped exclusion would leave its host in.
    fn find(&self, scope: &PatternScope) -> Result<IndexSet<usize>, InventoryError> {
        let mut found = IndexSet::new();
        let mut unknown = Vec::new();
        for word in self.words.iter().collect::<IndexSet<_>>() {
            match scope.find(word) {
                Some(hosts) => found.extend(hosts),
                None => unknown.push(word.as_str()),
            }
        }
        if unknown.is_empty() { Ok(found) } else { Err(scope.unknown_words_error(&unknown)) }
    }
}

fn is_glob(word: &str) -> bool {
    word.contains(['*', '?'])
}

fn without_padding(name: &str) -> String {
    let mut plain = String::with_capacity(name.len());
    for c in name.chars() {
        if c != '0' || plain.ends_with(|last: char| last.is_ascii_digit()) {
            plain.push(c);
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::inventory::settings::SettingsStack;
    use crate::transport::HostRoute;

    /// `n01` to `n12`, in the groups `odd` and `even`.
    fn hosts() -> Vec<Host> {
        let host = |n: usize| {
            let groups = vec![["even", "odd"][n % 2].to_owned()];
            let name = format!("n{n:02}").parse().unwrap();
            SettingsStack(Vec::new()).host(name, HostRoute::Local, groups)
        };
        (1..=12).map(host).collect()
    }

    /// A word, and the hosts that it means: bit 0 is `n01`.
    fn words() -> impl Strategy<Value = (String, u16)> {
        let fixed =
            [("all", 0xfff), ("odd", 0x555), ("even", 0xaaa), ("*1", 0x401), ("n1?", 0xe00)];
        let folded = |set: u16| {
            let hosts = hosts();
            let picked = hosts.iter().enumerate().filter(|(bit, _)| set >> bit & 1 == 1);
            (fold_names(picked.map(|(_, host)| host.name.as_str())), set)
        };
        prop_oneof![
            prop::sample::select(fixed.to_vec()).prop_map(|(word, set)| (word.to_owned(), set)),
            (0..12_u16).prop_map(move |bit| folded(1_u16 << bit)),
            (1..=0xfff_u16).prop_map(folded),
        ]
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn patterns_are_set_algebra(terms in prop::collection::vec(("[&!]?", words()), 1..6)) {
            let sets = |sign| terms.iter().filter(move |term| term.0 == sign).map(|term| term.1.1);
            let union = sets("").reduce(|all, set| all | set).unwrap_or(0xfff);
            let wanted = sets("&").chain(sets("!").map(|set| !set)).fold(union, |all, set| all & set);

            let pattern: Vec<_> = terms.iter().map(|(sign, (word, _))| format!("{sign}{word}")).collect();
            let picked = select_by_pattern(&pattern.join(","), &hosts());
            let bit = |name: &HostName| 1 << (name.as_str()[1..].parse::<u16>().unwrap() - 1);
            let picked = picked.ok().map(|names| names.iter().map(bit).sum());
            prop_assert_eq!(picked, Some(wanted).filter(|set| *set != 0));
        }

        #[test]
        fn any_text_picks_hosts_in_order_or_is_refused(
            pattern in "(n0|n1|odd|all|[0-2,&!*?é \x1b\\[\\]-]|\\[1-2\\]){0,6}",
        ) {
            match select_by_pattern(&pattern, &hosts()) {
                Ok(names) => prop_assert!(!names.is_empty() && names.is_sorted_by(|a, b| a < b)),
                Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
            }
        }
    }
}
