//! `login`: starts Codex's device login on the hosts that need it, sends each code to the front end,
//! and waits for the person to enter them. Hosts that share a Codex home get one code between them.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use serde::Serialize;
use tokio::sync::{OnceCell, mpsc};

use super::{CALL_TIMEOUT, Fleet, FleetReport, HostResult, WorkContext};
use crate::clock;
use crate::codex::login::{DeviceCode, DeviceLogin};
use crate::inventory::{Host, HostName};
use crate::ops::login::{LoginAction, LoginResult, home_token, keep_login};
use crate::protocol::{Fault, FaultCode, Outcome};
use crate::session::{LaunchFolder, RpcSession};

/// Codex gives up on a code after 15 minutes, and says so.
const LOGIN_TIMEOUT: Option<Duration> = Some(Duration::from_secs(17 * 60));

#[derive(Clone, Debug, Serialize)]
pub struct HostLoginCode {
    pub host: HostName,
    #[serde(flatten)]
    pub code: DeviceCode,
}

struct LoginRun {
    id: String,
    force: bool,
    codes: mpsc::UnboundedSender<HostLoginCode>,
    /// For each Codex home, the host that has logged it in.
    by_home: DashMap<String, Arc<OnceCell<Result<HostName, Fault>>>>,
}

impl HostResult for LoginResult {}

impl Fleet {
    /// Sends each code to `codes` as soon as its host has it, so that a slow host delays no other.
    /// `force` replaces the logins that hosts have.
    pub async fn login(
        &self,
        hosts: &[Host],
        force: bool,
        codes: mpsc::UnboundedSender<HostLoginCode>,
    ) -> FleetReport<LoginResult> {
        let id = format!("{:016x}", fastrand::u64(..));
        let run = Arc::new(LoginRun { id, force, codes, by_home: DashMap::new() });
        self.each_host(hosts, LOGIN_TIMEOUT, |context| run.clone().on_host(context)).await
    }
}

impl LoginRun {
    async fn on_host(self: Arc<Self>, context: WorkContext) -> Result<Outcome<LoginResult>, Fault> {
        let WorkContext { connection, host, .. } = &context;
        // A new host may have no workspace yet.
        let session = connection.open_session(&LaunchFolder::Any).await?;
        let limit = CALL_TIMEOUT.unwrap_or(Duration::MAX);
        let kept = clock::timeout(limit, keep_login(connection, &session, self.force)).await;
        let silent =
            |_| Fault::new(FaultCode::TimedOut, "Codex did not say whether it is logged in");
        if let Some(kept) = kept.map_err(silent)?? {
            return Ok(Outcome::ok(kept));
        }
        let token = home_token(connection, &self.id).await?;
        let login = self.by_home.entry(token).or_default().clone();
        let first = login.get_or_init(|| self.log_in(&host.name, &session)).await.clone()?;
        let detail = match first == host.name {
            true => "logged in".to_owned(),
            false => format!("logged in with {first}, whose home it shares"),
        };
        Ok(Outcome::ok(LoginResult { action: LoginAction::LoggedIn, detail }))
    }

    async fn log_in(&self, host: &HostName, session: &RpcSession) -> Result<HostName, Fault> {
        let login = DeviceLogin::start(session).await?;
        // If the front end has gone, the work is canceled too.
        let _ = self.codes.send(HostLoginCode { host: host.clone(), code: login.code.clone() });
        login.finish().await.map(|()| host.clone())
    }
}
