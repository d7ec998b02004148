//! The HTTP server of `proxy serve`. It serves the dashboard on loopback, passes API requests to
//! the fleet's service, and returns its reports as JSON.

mod api;
mod files;
mod guard;
mod hosts;
mod jobs;
mod raw;
mod state;
mod stream;
mod transcript;

use std::net::Ipv4Addr;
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

pub struct WebOptions {
    /// Zero takes any free port.
    pub port: u16,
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
    url: String,
}

impl WebServer {
    pub async fn bind(
        jobs: JobManager,
        selection: &HostSelection,
        options: WebOptions,
    ) -> Result<Self, Fault> {
        let files = files::routes(options.static_folder.as_deref())?;
        let cannot_listen = |error| {
            let message = format!("cannot listen on port {}: {error}", options.port);
            Fault::new(FaultCode::BadRequest, message)
                .hint("`--port 0` takes any port that is free")
        };
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, options.port)).await.map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;

        let state = WebState::start(jobs, selection).await?;
        let api = Router::new()
            .merge(raw::routes(options.allow_rpc))
            .merge(hosts::routes())
            .merge(jobs::routes())
            .route("/events", get(stream::events))
            .route("/{*rest}", any(async || ApiError::new(StatusCode::NOT_FOUND, "no such route")))
            .layer(DefaultBodyLimit::max(BODY_LIMIT))
            .layer(axum::middleware::map_response(api::as_json_error))
            .layer(axum::middleware::from_fn(api::finish_if_client_leaves))
            .with_state(state.clone());
        let guard = AccessGuard::new(address.port());
        let url = format!("http://{address}/?token={}", guard.token);
        Ok(Self { listener, router: guard.protect(files.nest("/api", api)), state, url })
    }

    /// The URL includes the token, so anyone who has it can use the server's hosts.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Serves until the fleet is canceled, and then stops the turns that cannot outlive it.
    pub async fn run(self) {
        let service = &self.state.service;
        let serving = axum::serve(self.listener, self.router).into_future();
        service.jobs.fleet.cancel.run_until_cancelled(serving).await;
        service.monitor.shutdown().await;
    }
}
