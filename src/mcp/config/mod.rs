//! Our table in Codex's `config.toml`: what it should hold, and what is wrong with the one there.

mod splice;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use crate::protocol::{Code, Fault};
use crate::text::mask_secrets;

/// The server's name, to clients and among Codex's `mcp_servers`.
pub const NAME: &str = "codex-fleet";

const SERVERS: &str = "mcp_servers";

/// Codex refuses a table that has one of these beside a `command`.
const HTTP_KEYS: [&str; 5] =
    ["url", "bearer_token", "bearer_token_env_var", "http_headers", "env_http_headers"];

/// Codex gives up on a call after 60 s unless told, which is before we give up on a host.
const TOOL_TIMEOUT: (&str, i64) = ("tool_timeout_sec", 300);

/// How Codex is to start the server.
pub struct Launcher {
    pub command: String,
    pub args: Vec<String>,
    /// Codex passes on few variables unless they are named.
    pub variables: Vec<String>,
}

/// The file as it is. One that is not there reads as empty.
pub struct Config {
    path: PathBuf,
    text: String,
    document: Table,
}

#[derive(Debug, PartialEq)]
pub enum Health {
    Absent,
    /// With the keys that differ.
    Stale(Vec<String>),
    /// With the keys that hold one.
    RawSecret(Vec<String>),
    Good,
}

impl Launcher {
    pub fn check(&self) -> Result<(), Fault> {
        match self.args.iter().find(|word| is_secret(word)) {
            None => Ok(()),
            Some(word) => Err(Fault::new(
                Code::BadRequest,
                format!("{} looks like a secret, and none is written", mask_secrets(word)),
            )
            .hint("put it in the host's `env` in the inventory")),
        }
    }

    /// What the user or Codex has added to `old` stays, but a secret is passed by its name.
    fn table(&self, old: Option<&Table>) -> Table {
        let mut table = old.cloned().unwrap_or_default();
        let mut variables = self.variables.clone();
        if let Some(Value::Table(env)) = table.get_mut("env") {
            let secrets = secret_keys(env);
            env.retain(|name, _| !secrets.iter().any(|secret| secret == name));
            if env.is_empty() && !secrets.is_empty() {
                table.remove("env");
            }
            variables.extend(secrets);
        }
        let mut named =
            table.get("env_vars").and_then(Value::as_array).cloned().unwrap_or_default();
        for variable in variables.into_iter().map(Value::from) {
            if !named.contains(&variable) {
                named.push(variable);
            }
        }
        table.insert("command".to_owned(), self.command.clone().into());
        table.insert("args".to_owned(), self.args.clone().into());
        table.insert("env_vars".to_owned(), named.into());
        table.entry(TOOL_TIMEOUT.0).or_insert(TOOL_TIMEOUT.1.into());
        table.retain(|key, value| {
            let is_off = key == "enabled" && value.as_bool() == Some(false);
            !(is_off || HTTP_KEYS.contains(&key) || holds_secret(key, value))
        });
        table
    }
}

impl Config {
    pub fn read(path: &Path) -> Result<Self, Fault> {
        match std::fs::read_to_string(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Fault::storage(path, error)),
            text => Self::parse(path, text.unwrap_or_default()),
        }
    }

    /// The arguments in our table.
    pub fn args(&self) -> Option<Vec<String>> {
        self.ours()?.get("args")?.clone().try_into().ok()
    }

    pub fn health(&self, launcher: &Launcher) -> Health {
        let Some(old) = self.ours() else { return Health::Absent };
        let places = |key: String| match &old[&key] {
            Value::Table(inner) => {
                secret_keys(inner).iter().map(|it| format!("{key}.{it}")).collect()
            }
            _ => vec![key],
        };
        let secrets: Vec<_> = secret_keys(old).into_iter().flat_map(places).collect();
        let new = launcher.table(Some(old));
        let keys: indexmap::IndexSet<_> = new.keys().chain(old.keys()).collect();
        let stale: Vec<_> = keys.into_iter().filter(|it| old.get(*it) != new.get(*it)).collect();
        match (secrets.is_empty(), stale.is_empty()) {
            (false, _) => Health::RawSecret(secrets),
            (true, false) => Health::Stale(stale.into_iter().cloned().collect()),
            (true, true) => Health::Good,
        }
    }

    /// The file with our table as it should be, and every byte outside that table as it is.
    pub fn merged(&self, launcher: &Launcher) -> Result<String, Fault> {
        let table = launcher.table(self.ours());
        if self.ours() == Some(&table) {
            return Ok(self.text.clone());
        }
        let mut wanted = self.document.clone();
        let servers = wanted.entry(SERVERS).or_insert(Table::new().into()).as_table_mut();
        let text = servers.and_then(|servers| {
            servers.insert(NAME.to_owned(), table.clone().into());
            splice::put(&self.text, &table)
        });
        let is_right = |text: &String| {
            Self::parse(&self.path, text.clone())
                .is_ok_and(|new| meaning(&new.document) == meaning(&wanted))
        };
        text.filter(is_right).ok_or_else(|| {
            Fault::storage(&self.path, format!("cannot add to `{SERVERS}` as it is written"))
                .hint(format!("write each server as a [{SERVERS}.NAME] table, and run this again"))
        })
    }

    fn parse(path: &Path, text: String) -> Result<Self, Fault> {
        // The parser's own words quote the line, which may hold a secret.
        let document = text.parse().map_err(|error: toml::de::Error| {
            let before = crate::text::head(&text, error.span().map_or(0, |span| span.start));
            let line = before.split('\n').count();
            Fault::new(Code::BadRequest, format!("{}:{line}: {}", path.display(), error.message()))
                .hint("Codex cannot read the file either; mend it, and run this again")
        })?;
        Ok(Self { path: path.to_owned(), text, document })
    }

    fn ours(&self) -> Option<&Table> {
        self.document.get(SERVERS)?.get(NAME)?.as_table()
    }
}

/// Unlike the table, this is equal to itself even if it holds a `nan`.
fn meaning(table: &Table) -> serde_json::Value {
    serde_json::json!(table)
}

fn secret_keys(table: &Table) -> Vec<String> {
    let secrets = table.iter().filter(|(key, value)| holds_secret(key, value));
    secrets.map(|(key, _)| key.clone()).collect()
}

fn holds_secret(key: &str, value: &Value) -> bool {
    match value {
        Value::String(text) => is_secret(&format!("{key}={text}")),
        Value::Array(items) => items.iter().any(|item| holds_secret("", item)),
        Value::Table(table) => !secret_keys(table).is_empty(),
        _ => false,
    }
}

fn is_secret(text: &str) -> bool {
    // A folder's name can look like a key, so a path is judged only by what it is given to.
    let text = match text.rsplit_once('=') {
        Some((name, path)) if path.starts_with(['/', '~']) => &format!("{name}=/a/path"),
        _ => text,
    };
    mask_secrets(text) != text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const OTHERS: &[&str] = &[
        "[mcp_servers.docs] # keep\ncommand   =   'docs'\n",
        "[projects.\"/a b\"]\ntrust_level = \"trusted\"\n\n\n",
        "[tui]\nnote = \"\"\"\n[mcp_servers.codex-fleet]\nx = 1\n\"\"\"\nratio = nan\n",
        "# [mcp_servers.codex-fleet]\n",
    ];
    const OURS: &[&str] = &[
        "",
        "[mcp_servers.codex-fleet]\ncommand = 'old'\nargs = [\n  'a', # one\n]\n",
        "  [ mcp_servers . \"codex-fleet\" ]\nurl = 'http://x'\nenv.API_TOKEN = 'hunter2'\n",
        "[mcp_servers.codex-fleet.env]\nAPI_TOKEN = 'hunter2'\nA = 'b'\n[mcp_servers.codex-fleet]\n",
    ];

    fn launcher() -> Launcher {
        let args = ["mcp", "serve", "--hosts=a \"b\"\n"].map(str::to_owned).into();
        Launcher {
            command: "/bin/cf".to_owned(),
            args,
            variables: vec!["SSH_AUTH_SOCK".to_owned()],
        }
    }

    fn config(text: &str) -> Config {
        Config::parse(Path::new("config.toml"), text.to_owned()).unwrap()
    }

    #[test]
    fn every_way_to_write_the_servers_takes_ours() {
        for old in [
            "mcp_servers = {}",
            "mcp_servers = { docs = { command = 'docs' } }",
            "mcp_servers = { codex-fleet = { command = 'old' }, docs = { command = 'docs' } }",
            "mcp_servers.docs.command = 'docs'\nmcp_servers.codex-fleet.command = 'old'\nmodel = 'm'",
            "[mcp_servers]\ncodex-fleet = { command = 'old' } # ours",
            "[mcp_servers]\ncodex-fleet.command = 'old'\ndocs.command = 'docs'",
        ] {
            let new = config(old).merged(&launcher()).unwrap_or_else(|_| panic!("{old}"));
            assert_eq!(config(&new).health(&launcher()), Health::Good, "{new}");
        }
        assert!(config("mcp_servers = 3").merged(&launcher()).is_err());
    }

    #[test]
    fn what_others_added_stays_and_a_secret_goes_by_name() {
        let old = config(
            "[mcp_servers.codex-fleet]\nenv_vars = ['MINE']\ntool_timeout_sec = 9\nenabled = false\n\
             env = { API_TOKEN = 'hunter2', LANG = 'C' }\ntools.fleet_hosts.approval_mode = 'approve'",
        );
        assert_eq!(old.health(&launcher()), Health::RawSecret(vec!["env.API_TOKEN".to_owned()]));
        assert_eq!(
            meaning(config(&old.merged(&launcher()).unwrap()).ours().unwrap()),
            serde_json::json!({
                "command": "/bin/cf", "args": launcher().args, "tool_timeout_sec": 9,
                "env_vars": ["MINE", "SSH_AUTH_SOCK", "API_TOKEN"], "env": {"LANG": "C"},
                "tools": {"fleet_hosts": {"approval_mode": "approve"}},
            })
        );
    }

    #[test]
    fn another_tool_can_be_allowed_after_a_rewrite() {
        let allow = |tool| format!("[{SERVERS}.{NAME}.tools.{tool}]\napproval_mode = 'approve'\n");
        let rewritten = config(&allow("one")).merged(&launcher()).unwrap();
        let new = config(&(rewritten + &allow("two")));
        assert_eq!(new.ours().unwrap()["tools"].as_table().unwrap().len(), 2);
    }

    #[test]
    fn a_path_is_no_secret_unless_it_is_given_to_one() {
        let folder = "/srv/hf_transformers_finetune";
        let args = vec![format!("--inventory={folder}/fleet.toml")];
        let launcher = Launcher { command: format!("{folder}/cf"), args, ..launcher() };
        launcher.check().unwrap();
        let old = config(&format!(
            "[mcp_servers.codex-fleet]\nenv = {{ HF_HOME = '{folder}', SECRET_KEY = '/wJalrXUtn' }}"
        ));
        assert_eq!(old.health(&launcher), Health::RawSecret(vec!["env.SECRET_KEY".to_owned()]));
        let new = config(&old.merged(&launcher).unwrap());
        assert_eq!(new.health(&launcher), Health::Good);
        assert_eq!(new.ours().unwrap()["env"]["HF_HOME"].as_str(), Some(folder));
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn every_other_byte_stays(
            others in prop::sample::subsequence(OTHERS, 0..=OTHERS.len()).prop_shuffle(),
            ours in prop::sample::select(OURS),
            place: prop::sample::Index,
            (bom, newline) in ("\u{feff}?", "\r?\n"),
        ) {
            let (before, after) = others.split_at(place.index(others.len() + 1));
            let [before, ours, after] =
                [bom + &before.concat(), ours.to_owned(), after.concat()].map(|it| it.replace('\n', &newline));
            let old = format!("{before}{ours}{after}");
            let new = config(&old).merged(&launcher()).unwrap();
            match ours.is_empty() {
                true => prop_assert!(new.starts_with(&old)),
                false => prop_assert!(new.starts_with(&before) && new.ends_with(&after), "{new}"),
            }
            prop_assert!(!new.contains("hunter2"));
            prop_assert!(!old.contains('\r') || !new.replace("\r\n", "").contains('\n'));
            prop_assert_eq!(config(&new).health(&launcher()), Health::Good);
            prop_assert_eq!(config(&new).merged(&launcher()).unwrap(), new);
        }
    }
}
