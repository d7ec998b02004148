//! Our table in Codex's `config.toml`. Given how the server should start, it says what is wrong
//! with the existing table, and returns the file's text with that table corrected.

mod splice;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use toml::{Table, Value};

use crate::protocol::{Fault, FaultCode};
use crate::text::mask_secrets;

/// The server's name, to clients and among Codex's `mcp_servers`.
pub const NAME: &str = "codex-fleet";

const SERVERS: &str = "mcp_servers";

/// Codex refuses a table that has one of these beside a `command`.
const HTTP_KEYS: [&str; 5] =
    ["url", "bearer_token", "bearer_token_env_var", "http_headers", "env_http_headers"];

/// How long Codex waits for a call unless the table says otherwise.
pub const DEFAULT_TOOL_TIMEOUT: Duration = Duration::from_secs(60);

/// Codex's default is sooner than we give up on a host. This also bounds a wait for a job.
const TOOL_TIMEOUT: (&str, i64) = ("tool_timeout_sec", 300);

pub struct ServerLaunch {
    pub command: String,
    pub args: Vec<String>,
    /// Codex passes on few variables unless they are named.
    pub variables: Vec<String>,
}

/// The file's contents. A missing file reads as empty.
pub struct CodexConfigFile {
    path: PathBuf,
    text: String,
    document: Table,
}

#[derive(Debug, PartialEq)]
pub enum TableHealth {
    Absent,
    /// With the keys that differ.
    Stale(Vec<String>),
    /// With the keys that hold one.
    RawSecret(Vec<String>),
    Good,
}

impl ServerLaunch {
    /// Refuses arguments that look like secrets.
    pub fn check(&self) -> Result<(), Fault> {
        let Some(word) = self.args.iter().find(|word| is_secret(word)) else { return Ok(()) };
        let message = format!("{} looks like a secret, and none is written", mask_secrets(word));
        let hint = "put it in the host's `env` in the inventory";
        Err(Fault::new(FaultCode::BadRequest, message).hint(hint))
    }

    /// The table as it should be. Keys that others added to `old` stay, but a secret in `env` is
    /// replaced by its name in `env_vars`.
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

impl CodexConfigFile {
    pub fn read(path: &Path) -> Result<Self, Fault> {
        match std::fs::read_to_string(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Fault::storage(path, error)),
            text => Self::parse(path, text.unwrap_or_default()),
        }
    }

    pub fn args(&self) -> Option<Vec<String>> {
        self.our_table()?.get("args")?.clone().try_into().ok()
    }

    pub fn tool_timeout(&self) -> Option<Duration> {
        let seconds = self.our_table()?.get(TOOL_TIMEOUT.0)?.clone().try_into().ok()?;
        Duration::try_from_secs_f64(seconds).ok()
    }

    pub fn health(&self, launch: &ServerLaunch) -> TableHealth {
        let Some(old) = self.our_table() else { return TableHealth::Absent };
        let secret_paths = |key: String| match &old[&key] {
            Value::Table(inner) => {
                secret_keys(inner).iter().map(|name| format!("{key}.{name}")).collect()
            }
            _ => vec![key],
        };
        let secrets: Vec<_> = secret_keys(old).into_iter().flat_map(secret_paths).collect();
        let new = launch.table(Some(old));
        let keys: indexmap::IndexSet<_> = new.keys().chain(old.keys()).collect();
        let stale: Vec<_> = keys.into_iter().filter(|key| old.get(*key) != new.get(*key)).collect();
        match (secrets.is_empty(), stale.is_empty()) {
            (false, _) => TableHealth::RawSecret(secrets),
            (true, false) => TableHealth::Stale(stale.into_iter().cloned().collect()),
            (true, true) => TableHealth::Good,
        }
    }

    /// The file with our table as it should be, and every byte outside that table as it is.
    pub fn merged(&self, launch: &ServerLaunch) -> Result<String, Fault> {
        let table = launch.table(self.our_table());
        if self.our_table() == Some(&table) {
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
                .is_ok_and(|new| as_json(&new.document) == as_json(&wanted))
        };
        text.filter(is_right).ok_or_else(|| {
            Fault::storage(&self.path, format!("cannot add to `{SERVERS}` as it is written"))
                .hint(format!("write each server as a [{SERVERS}.NAME] table, and run this again"))
        })
    }

    fn parse(path: &Path, text: String) -> Result<Self, Fault> {
        // The parser's full message quotes the line, which may hold a secret.
        let document = text.parse().map_err(|error: toml::de::Error| {
            let before = crate::text::truncate(&text, error.span().map_or(0, |span| span.start));
            let line = before.split('\n').count();
            let message = format!("{}:{line}: {}", path.display(), error.message());
            let hint = "Codex cannot read the file either; fix it, and run this again";
            Fault::new(FaultCode::BadRequest, message).hint(hint)
        })?;
        Ok(Self { path: path.to_owned(), text, document })
    }

    fn our_table(&self) -> Option<&Table> {
        self.document.get(SERVERS)?.get(NAME)?.as_table()
    }
}

/// For comparing: unlike a TOML table, this equals itself even if the table holds a `nan`.
fn as_json(table: &Table) -> serde_json::Value {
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
    // A folder's name can look like an API key, so a path is judged only by its setting's name.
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

    fn sample_launch() -> ServerLaunch {
        let args = ["mcp", "serve", "--hosts=a \"b\"\n"].map(str::to_owned).into();
        let variables = vec!["SSH_AUTH_SOCK".to_owned()];
        ServerLaunch { command: "/bin/cf".to_owned(), args, variables }
    }

    fn config(text: &str) -> CodexConfigFile {
        CodexConfigFile::parse(Path::new("config.toml"), text.to_owned()).unwrap()
    }

    #[test]
    fn our_table_merges_into_every_toml_form_of_the_servers() {
        for old in [
            "mcp_servers = {}",
            "mcp_servers = { docs = { command = 'docs' } }",
            "mcp_servers = { codex-fleet = { command = 'old' }, docs = { command = 'docs' } }",
            "mcp_servers.docs.command = 'docs'\nmcp_servers.codex-fleet.command = 'old'\nmodel = 'm'",
            "[mcp_servers]\ncodex-fleet = { command = 'old' } # ours",
            "[mcp_servers]\ncodex-fleet.command = 'old'\ndocs.command = 'docs'",
        ] {
            let new = config(old).merged(&sample_launch()).unwrap_or_else(|_| panic!("{old}"));
            assert_eq!(config(&new).health(&sample_launch()), TableHealth::Good, "{new}");
        }
        assert!(config("mcp_servers = 3").merged(&sample_launch()).is_err());
    }

    #[test]
    fn added_keys_stay_and_a_secret_is_passed_by_name() {
        let old = config(
            "[mcp_servers.codex-fleet]\nenv_vars = ['MINE']\ntool_timeout_sec = 9\nenabled = false\n\
             env = { API_TOKEN = 'hunter2', LANG = 'C' }\ntools.fleet_hosts.approval_mode = 'approve'",
        );
        let secrets = vec!["env.API_TOKEN".to_owned()];
        assert_eq!(old.health(&sample_launch()), TableHealth::RawSecret(secrets));
        assert_eq!(
            as_json(config(&old.merged(&sample_launch()).unwrap()).our_table().unwrap()),
            serde_json::json!({
                "command": "/bin/cf", "args": sample_launch().args, "tool_timeout_sec": 9,
                "env_vars": ["MINE", "SSH_AUTH_SOCK", "API_TOKEN"], "env": {"LANG": "C"},
                "tools": {"fleet_hosts": {"approval_mode": "approve"}},
            })
        );
    }

    #[test]
    fn another_tool_can_be_allowed_after_a_rewrite() {
        let allow = |tool| format!("[{SERVERS}.{NAME}.tools.{tool}]\napproval_mode = 'approve'\n");
        let rewritten = config(&allow("one")).merged(&sample_launch()).unwrap();
        let new = config(&(rewritten + &allow("two")));
        assert_eq!(new.our_table().unwrap()["tools"].as_table().unwrap().len(), 2);
    }

    #[test]
    fn a_path_is_a_secret_only_under_a_secret_name() {
        let folder = "/srv/hf_transformers_finetune";
        let args = vec![format!("--inventory={folder}/fleet.toml")];
        let launch = ServerLaunch { command: format!("{folder}/cf"), args, ..sample_launch() };
        launch.check().unwrap();
        let old = config(&format!(
            "[mcp_servers.codex-fleet]\nenv = {{ HF_HOME = '{folder}', SECRET_KEY = '/wJalrXUtn' }}"
        ));
        assert_eq!(old.health(&launch), TableHealth::RawSecret(vec!["env.SECRET_KEY".to_owned()]));
        let new = config(&old.merged(&launch).unwrap());
        assert_eq!(new.health(&launch), TableHealth::Good);
        assert_eq!(new.our_table().unwrap()["env"]["HF_HOME"].as_str(), Some(folder));
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn bytes_outside_our_table_stay(
            others in prop::sample::subsequence(OTHERS, 0..=OTHERS.len()).prop_shuffle(),
            ours in prop::sample::select(OURS),
            place: prop::sample::Index,
            (bom, newline) in ("\u{feff}?", "\r?\n"),
        ) {
            let (before, after) = others.split_at(place.index(others.len() + 1));
            let [before, ours, after] =
                [bom + &before.concat(), ours.to_owned(), after.concat()].map(|text| text.replace('\n', &newline));
            let old = format!("{before}{ours}{after}");
            let new = config(&old).merged(&sample_launch()).unwrap();
            match ours.is_empty() {
                true => prop_assert!(new.starts_with(&old)),
                false => prop_assert!(new.starts_with(&before) && new.ends_with(&after), "{new}"),
            }
            prop_assert!(!new.contains("hunter2"));
            prop_assert!(!old.contains('\r') || !new.replace("\r\n", "").contains('\n'));
            prop_assert_eq!(config(&new).health(&sample_launch()), TableHealth::Good);
            prop_assert_eq!(config(&new).merged(&sample_launch()).unwrap(), new);
        }
    }
}
