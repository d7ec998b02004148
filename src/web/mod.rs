//! The HTTP server of `dashboard` and `proxy serve`. It serves the dashboard on loopback, passes API requests to
//! the fleet's service, and returns its reports as JSON.

mod api;
mod files;
mod guard;
mod hosts;
mod inbox;
mod job_view;
mod jobs;
mod raw;
mod review;
mod start;
mod state;
mod stream;
mod transcript;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::routing::{any, get};
use tokio::net::TcpListener;

use self::api::{ApiError, BODY_LIMIT};
use self::guard::AccessGuard;
use self::state::WebState;
use crate::fleet::job::JobManager;
use crate::inventory::HostSelection;
use crate::protocol::{Fault, FaultCode};

pub const DEFAULT_PORT: u16 = 3587;

pub struct WebOptions {
    /// Zero takes any free port. `None` takes [`DEFAULT_PORT`] if that is free, and otherwise any.
    pub port: Option<u16>,
    /// Served at `/`. The dashboard then moves to `/fleet/`.
    pub static_folder: Option<PathBuf>,
    /// Opens the routes that call any method on a host.
    pub allow_rpc: bool,
}

/// A server that has bound its port. It answers once it is [run](Self::run).
pub struct WebServer {
    listener: TcpListener,
    router: Router,
    state: Arc<WebState>,
    address: SocketAddr,
    guard: Arc<AccessGuard>,
}

impl WebServer {
    pub async fn bind(
        jobs: JobManager,
        selection: &HostSelection,
        options: WebOptions,
    ) -> Result<Self, Fault> {
        let files = files::routes(options.static_folder.as_deref())?;
        let port = options.port.unwrap_or(DEFAULT_PORT);
        let cannot_listen = |error| {
            let message = format!("cannot listen on port {port}: {error}");
            Fault::new(FaultCode::BadRequest, message)
                .hint("`--port 0` takes any port that is free")
        };
        let listener = match TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await {
            Err(_) if options.port.is_none() => TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await,
            bound => bound,
        };
        let listener = listener.map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;

        let state = WebState::start(jobs, selection).await?;
        let api = Router::new()
            .merge(raw::routes(options.allow_rpc))
            .merge(hosts::routes())
            .merge(jobs::routes())
            .merge(review::routes())
            .route("/events", get(stream::events))
            .route("/{*rest}", any(async || ApiError::new(StatusCode::NOT_FOUND, "no such route")))
            .layer(DefaultBodyLimit::max(BODY_LIMIT))
            .layer(axum::middleware::map_response(api::as_json_error))
            .layer(axum::middleware::from_fn(api::finish_if_client_leaves))
            .with_state(state.clone());
        let guard = Arc::new(AccessGuard::new(address.port()));
        let router = guard.clone().protect(files.nest("/api", api));
        Ok(Self { listener, router, state, address, guard })
    }

    /// The URL includes the token, so anyone who has it can use the server's hosts.
    pub fn url(&self) -> String {
        format!("http://{}/?token={}", self.address, self.guard.token)
    }

    /// A URL for a browser's command line, which other accounts can read. It logs in once, and soon expires.
    pub fn single_use_url(&self) -> String {
        format!("http://{}/?token={}", self.address, self.guard.new_single_use_code())
    }

    /// Serves until the fleet is canceled, and then stops the turns that cannot outlive it.
    pub async fn run(self) {
        let service = &self.state.service;
        let serving = axum::serve(self.listener, self.router).into_future();
        service.jobs.fleet.cancel.run_until_cancelled(serving).await;
        service.monitor.shutdown().await;
    }
}
