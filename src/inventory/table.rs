//! Parses one table of an inventory (`[defaults]`, `[groups.NAME]`, `[hosts.NAME]` or
//! `[sources.NAME]`) into an [`InventoryTable`]. Every error points at the key or value in the file.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::Duration;

use clap::ValueEnum;
use regex::{NoExpand, Regex};
use serde::Deserialize;
use serde::de::IntoDeserializer;
use serde_json::Value as Json;
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use super::error::quoted;
use super::host::{check_name, ssh_route};
use super::source::SourceFile;
use super::{HostName, HostSettings, InventoryError, RepositoryPattern};
use crate::protocol::LaunchSettings;
use crate::transport::HostRoute;
use crate::transport::ssh::SshConfigSource;

#[derive(Default)]
pub struct InventoryTable {
    pub settings: HostSettings,
    pub route: Option<Spanned<RouteTemplate>>,
    pub groups: Vec<Spanned<String>>,
    /// Only a source has a command, and a time limit for it in seconds.
    pub command: Vec<String>,
    pub timeout: Option<usize>,
    /// An estimate of the memory that one host's copy of these settings takes.
    pub size_bytes: usize,
}

/// The value of `ssh` or `connect`, before its ranges are expanded or a source's `{{ host }}` is filled in.
pub enum RouteTemplate {
    Ssh(String),
    Connect(Vec<String>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TableKind {
    Host,
    Source,
    /// `[defaults]` or a group's table.
    Shared,
}

/// A key and its value, with the file that they came from.
#[derive(Clone, Copy)]
pub struct TomlField<'a> {
    source: &'a SourceFile,
    key: &'a Spanned<DeString<'a>>,
    value: &'a Spanned<DeValue<'a>>,
}

impl InventoryTable {
    pub fn read(table: TomlField, kind: TableKind) -> Result<Self, InventoryError> {
        let mut parsed =
            Self { size_bytes: estimate_bytes(table.value.get_ref()), ..Self::default() };
        let hint = "settings go under [defaults], [groups.NAME] or [hosts.NAME]";
        for field in table.fields().map_err(|error| error.with_hint(hint))? {
            parsed.set(field, kind)?;
        }
        if kind == TableKind::Source && parsed.command.is_empty() {
            let hint = r#"add one that prints hosts: command = ["sinfo", "-h", "-N", "-o", "%N"]"#;
            return Err(
                table.at_key(InventoryError::new("the source has no command").with_hint(hint))
            );
        }
        Ok(parsed)
    }

    pub fn time_limit(&self) -> Duration {
        Duration::from_secs(self.timeout.unwrap_or(DEFAULT_SOURCE_SECONDS) as u64)
    }

    fn set(&mut self, field: TomlField, kind: TableKind) -> Result<(), InventoryError> {
        let settings = &mut self.settings;
        let with_span = |route| Some(Spanned::new(field.value.span(), route));
        match field.name() {
            "command" if kind == TableKind::Source => self.command = field.command()?,
            "timeout" if kind == TableKind::Source => {
                self.timeout = Some(field.count(MAX_SOURCE_SECONDS)?);
            }
            key if (HOST_KEYS.contains(&key) && kind == TableKind::Shared)
                || (key == "groups" && kind == TableKind::Source) =>
            {
                return Err(field.at_key(format!("{key:?} belongs in a [hosts.NAME] table")));
            }
            "ssh" | "connect" if self.route.is_some() => {
                return Err(field.at_key(r#"a host has "ssh" or "connect", not both"#.to_owned()));
            }
            "sandbox" | "permissions"
                if settings.sandbox.is_some() || settings.permissions.is_some() =>
            {
                let message = r#"a table has "sandbox" or "permissions", not both"#;
                return Err(field.at_key(message.to_owned()));
            }
            "ssh" => self.route = with_span(RouteTemplate::Ssh(field.non_empty_text()?)),
            "connect" => self.route = with_span(RouteTemplate::Connect(field.command()?)),
            "groups" => self.groups = field.list(TomlField::group)?,
            "ssh_config" => {
                settings.ssh_config = Some(match field.non_empty_text()? {
                    none if none == "none" => SshConfigSource::None,
                    path => SshConfigSource::Path(path.into()),
                });
            }
            "identity_file" => settings.identity_file = Some(field.non_empty_text()?.into()),
            "cwd" => settings.cwd = Some(field.non_empty_text()?),
            "toybox" => settings.toybox = Some(field.choice(&TOYBOXES)?),
            "toybox_command" => settings.toybox_command = Some(field.non_empty_text()?),
            "codex_command" => settings.codex_command = Some(field.non_empty_text()?),
            "codex_args" => settings.codex_args = Some(field.list(TomlField::text)?),
            "path_prepend" => settings.path_prepend = Some(field.list(TomlField::non_empty_text)?),
            "env" => {
                settings.env = field.fields()?.map(TomlField::variable).collect::<Result<_, _>>()?
            }
            "inherit_env" => settings.inherit_env = Some(field.list(TomlField::variable_name)?),
            "persist" => settings.persist = Some(field.persist()?),
            "model" => settings.model = Some(field.non_empty_text()?),
            "effort" => settings.effort = Some(field.non_empty_text()?),
            "sandbox" => settings.sandbox = Some(field.variant()?),
            "approval_policy" => settings.approval_policy = Some(field.variant()?),
            "permissions" => settings.permissions = Some(field.non_empty_text()?),
            "notify" => settings.notify = Some(field.text()?),
            "allow_commands" => {
                settings.allow_commands = Some(field.list(TomlField::non_empty_text)?)
            }
            "allow_repos" => settings.allow_repos = Some(field.list(TomlField::repositories)?),
            "slots" => settings.slots = Some(field.count(MAX_SLOTS)?),
            "vars" => settings.vars = field.object()?,
            "disabled" => settings.disabled = Some(field.flag()?),
            _ => return Err(field.unknown_setting(kind)),
        }
        if kind == TableKind::Source
            && self.route.as_ref().is_some_and(|route| !route.get_ref().names_host())
        {
            let message =
                format!("{:?} would take all of the source's hosts to one place", field.name());
            let hint = "write {{ host }} where each host's name goes";
            return Err(field.at_value(InventoryError::new(message).with_hint(hint)));
        }
        Ok(())
    }
}

static HOST_PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{\{ *host *\}\}").expect("the pattern is valid"));

impl RouteTemplate {
    /// The route to one of a source's hosts.
    pub fn filled(&self, name: &HostName) -> Result<HostRoute, InventoryError> {
        let fill = |word: &String| {
            HOST_PLACEHOLDER.replace_all(word, NoExpand(name.as_str())).into_owned()
        };
        match self {
            Self::Ssh(destination) => ssh_route(&fill(destination)),
            Self::Connect(words) => Ok(HostRoute::Command(words.iter().map(fill).collect())),
        }
    }

    fn names_host(&self) -> bool {
        match self {
            Self::Ssh(destination) => HOST_PLACEHOLDER.is_match(destination),
            Self::Connect(words) => words.iter().any(|word| HOST_PLACEHOLDER.is_match(word)),
        }
    }
}

impl<'a> TomlField<'a> {
    pub fn all(source: &'a SourceFile, table: &'a DeTable<'a>) -> impl Iterator<Item = Self> {
        table.iter().map(move |(key, value)| Self { source, key, value })
    }

    pub fn name(self) -> &'a str {
        self.key.get_ref()
    }

    pub fn key_span(self) -> Range<usize> {
        self.key.span()
    }

    pub fn fields(self) -> Result<impl Iterator<Item = Self>, InventoryError> {
        let table = self.value.get_ref().as_table().ok_or_else(|| self.must_be("a table"))?;
        Ok(Self::all(self.source, table))
    }

    pub fn at_key(self, error: impl Into<InventoryError>) -> InventoryError {
        self.source.locate(self.key.span(), error.into())
    }

    pub fn unknown_section(self) -> InventoryError {
        let name = self.name();
        let hint = if SHARED_KEYS.split(' ').any(|key| key == name) {
            "put it under [defaults]"
        } else {
            "an inventory has the tables [defaults], [groups.NAME], [hosts.NAME] and [sources.NAME]"
        };
        let sections = ["defaults", "groups", "hosts", "sources"];
        self.at_key(self.unknown().with_hint(hint).suggest(name, sections))
    }

    fn unknown(self) -> InventoryError {
        InventoryError::new(format!("unknown key {}", quoted(self.name())))
    }

    fn unknown_setting(self, kind: TableKind) -> InventoryError {
        let name = self.name();
        let own_keys: &[_] = if kind == TableKind::Source { &SOURCE_KEYS } else { &HOST_KEYS };
        let keys = || own_keys.iter().copied().chain(SHARED_KEYS.split(' '));
        let start = self.key.span().start;
        if self.value.get_ref().is_table()
            && crate::text::closest_match(name, ["env", "vars"]).is_none()
        {
            if let Some(error) = unquoted_name_error(self.source.line_at(start)) {
                return self.at_key(error);
            } else if self.source.text[..start].ends_with('.') {
                let hint = "a name with a dot needs quotes: \"dev.example.com\"";
                return self.at_key(self.unknown().with_hint(hint));
            }
        }
        self.at_key(match name {
            "hosts" | "members" | "children" => {
                self.unknown().with_hint("each host names its groups: groups = [\"NAME\"]")
            }
            "host" | "hostname" | "address" | "user" | "port" => {
                self.unknown().with_hint("write ssh = \"user@host:port\"")
            }
            _ => {
                let all = format!("the keys are {}", keys().collect::<Vec<_>>().join(", "));
                self.unknown().with_hint(all).suggest(name, keys())
            }
        })
    }

    fn at_value(self, error: InventoryError) -> InventoryError {
        self.source.locate(self.value.span(), error)
    }

    fn must_be(self, what: &str) -> InventoryError {
        self.at_value(format!("{} must be {what}", quoted(self.name())).into())
    }

    fn text(self) -> Result<String, InventoryError> {
        match self.value.get_ref().as_str() {
            Some(text) if text.contains('\0') => Err(self.must_be("free of NUL characters")),
            Some(text) => Ok(text.to_owned()),
            None => Err(self.must_be("text in quotes")),
        }
    }

    fn non_empty_text(self) -> Result<String, InventoryError> {
        let text = self.text()?;
        if text.is_empty() { Err(self.must_be("text that is not empty")) } else { Ok(text) }
    }

    fn flag(self) -> Result<bool, InventoryError> {
        self.value.get_ref().as_bool().ok_or_else(|| self.must_be("true or false"))
    }

    fn count(self, most: usize) -> Result<usize, InventoryError> {
        let count = self.integer().and_then(|count| usize::try_from(count).ok());
        let count = count.filter(|count| (1..=most).contains(count));
        count.ok_or_else(|| self.must_be(&format!("a whole number from 1 to {most}")))
    }

    /// A number is seconds.
    fn persist(self) -> Result<Duration, InventoryError> {
        let text = self.integer().map(|seconds| seconds.to_string()).or_else(|| self.text().ok());
        LaunchSettings::parse_persist(&text.unwrap_or_default())
            .map_err(|wanted| self.must_be(wanted))
    }

    fn integer(self) -> Option<i64> {
        let integer = self.value.get_ref().as_integer()?;
        i64::from_str_radix(integer.as_str(), integer.radix()).ok()
    }

    fn list<T>(
        self,
        item: impl Fn(Self) -> Result<T, InventoryError>,
    ) -> Result<Vec<T>, InventoryError> {
        let items = self.value.get_ref().as_array();
        let items = items.ok_or_else(|| self.must_be("a list, such as [\"a\", \"b\"]"))?;
        items.iter().map(|value| item(Self { value, ..self })).collect()
    }

    fn command(self) -> Result<Vec<String>, InventoryError> {
        let words = self.list(Self::text)?;
        if words.first().is_none_or(String::is_empty) {
            return Err(self.must_be("a program and its arguments"));
        }
        Ok(words)
    }

    fn group(self) -> Result<Spanned<String>, InventoryError> {
        let name = self.text()?;
        check_name("group", &name).map_err(|why| self.at_value(why.into()))?;
        Ok(Spanned::new(self.value.span(), name))
    }

    fn repositories(self) -> Result<RepositoryPattern, InventoryError> {
        RepositoryPattern::parse(&self.text()?).map_err(|why| self.at_value(why.to_owned().into()))
    }

    fn variable(self) -> Result<(String, String), InventoryError> {
        check_variable(self.name()).map_err(|error| self.at_key(error))?;
        Ok((self.name().to_owned(), self.text()?))
    }

    fn variable_name(self) -> Result<String, InventoryError> {
        let name = self.text()?;
        check_variable(&name).map_err(|error| self.at_value(error))?;
        Ok(name)
    }

    fn variant<T: ValueEnum + Deserialize<'a>>(self) -> Result<T, InventoryError> {
        let values: Vec<_> = T::value_variants().iter().filter_map(T::to_possible_value).collect();
        self.choice(&values.iter().map(|value| value.get_name()).collect::<Vec<_>>())
    }

    fn choice<T: Deserialize<'a>>(self, choices: &[&str]) -> Result<T, InventoryError> {
        let text = self.text()?;
        T::deserialize(text.as_str().into_deserializer()).map_err(|_: serde::de::value::Error| {
            let one_of = format!("one of {}", choices.join(", "));
            self.must_be(&one_of).suggest(&text, choices.iter().copied())
        })
    }

    fn object(self) -> Result<serde_json::Map<String, Json>, InventoryError> {
        self.fields()?.map(|field| Ok((field.name().to_owned(), field.json()?))).collect()
    }

    fn json(self) -> Result<Json, InventoryError> {
        let number = |n: Option<serde_json::Number>| {
            n.map(Json::Number).ok_or_else(|| self.must_be("a finite number of 64 bits"))
        };
        match self.value.get_ref() {
            DeValue::String(text) => Ok(text.as_ref().into()),
            DeValue::Boolean(flag) => Ok((*flag).into()),
            DeValue::Datetime(time) => Ok(time.to_string().into()),
            DeValue::Integer(_) => number(self.integer().map(Into::into)),
            DeValue::Float(float) => {
                number(float.as_str().parse().ok().and_then(serde_json::Number::from_f64))
            }
            DeValue::Array(_) => self.list(Self::json).map(Json::Array),
            DeValue::Table(_) => self.object().map(Json::Object),
        }
    }
}

/// Explains a header that lacks quotes, such as `[hosts.dev.example.com]` or `[hosts.gpu[1-4]]`. TOML
/// reports those as a nested table or a syntax error.
pub fn unquoted_name_error(line: &str) -> Option<InventoryError> {
    let header = line.split('#').next()?.trim().strip_prefix('[')?.strip_suffix(']')?;
    let (section, name) = header.trim().split_once('.')?;
    let is_bare = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let special = name.chars().find(|c| !is_bare(*c))?;
    (["hosts", "groups", "sources"].contains(&section) && !name.contains(['"', '\''])).then(|| {
        let name = quoted(name);
        let message = format!("the name {name} needs quotes, because it contains {special:?}");
        InventoryError::new(message).with_hint(format!("write [{section}.{name}]"))
    })
}

const HOST_KEYS: [&str; 3] = ["ssh", "connect", "groups"];

const SOURCE_KEYS: [&str; 4] = ["command", "timeout", "ssh", "connect"];

const SHARED_KEYS: &str = "ssh_config identity_file cwd toybox toybox_command codex_command \
    codex_args path_prepend env inherit_env model effort sandbox approval_policy permissions slots \
    notify allow_commands allow_repos persist vars disabled";

const TOYBOXES: [&str; 4] = ["auto", "builtin", "codex-toys", "none"];

const MAX_SLOTS: usize = 1024;

const DEFAULT_SOURCE_SECONDS: usize = 30;

const MAX_SOURCE_SECONDS: usize = 3600;

fn check_variable(name: &str) -> Result<(), InventoryError> {
    let has_valid_start = name.starts_with(|c: char| !c.is_ascii_digit());
    if has_valid_start && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return Ok(());
    }
    Err(InventoryError::new(format!("{} cannot name an environment variable", quoted(name)))
        .with_hint("use letters, digits and _, and do not start with a digit"))
}

fn estimate_bytes(value: &DeValue) -> usize {
    let inside = match value {
        DeValue::String(text) => text.len(),
        DeValue::Array(items) => items.iter().map(|item| estimate_bytes(item.get_ref())).sum(),
        DeValue::Table(table) => {
            let key_bytes: usize = table.keys().map(|key| key.get_ref().len()).sum();
            key_bytes + table.values().map(|value| estimate_bytes(value.get_ref())).sum::<usize>()
        }
        _ => 0,
    };
    size_of::<Json>() + inside
}
