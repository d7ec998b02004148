//! `proxy serve`: the fleet over HTTP on loopback, and the dashboard that uses it.

mod api;
mod files;
mod guard;
mod hosts;
mod hub;
mod jobs;
mod raw;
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
use tokio::sync::mpsc;

use self::api::{BODY_LIMIT, Refusal};
use self::guard::Guard;
use self::hub::Hub;
use crate::fleet::job::Jobs;
use crate::fleet::service::Service;
use crate::inventory::Selection;
use crate::protocol::{Code, Fault};

pub struct Options {
    /// Zero takes any that is free.
    pub port: u16,
    /// Served at `/`, in the dashboard's place.
    pub static_folder: Option<PathBuf>,
    /// Opens the routes that call any method on a host.
    pub allow_rpc: bool,
}

/// It listens already, and answers once it is [run](Self::run).
pub struct Server {
    listener: TcpListener,
    router: Router,
    hub: Arc<Hub>,
    url: String,
}

impl Server {
    pub async fn bind(jobs: Jobs, selection: &Selection, options: Options) -> Result<Self, Fault> {
        let files = files::routes(options.static_folder.as_deref())?;
        let cannot_listen = |error| {
            let message = format!("cannot listen on port {}: {error}", options.port);
            Fault::new(Code::BadRequest, message).hint("`--port 0` takes any port that is free")
        };
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, options.port)).await.map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;

        let (sink, events) = mpsc::channel(1024);
        let hub = Hub::start(Service::new(jobs, selection, Some(sink))?, events).await?;
        let api = Router::new()
            .merge(raw::routes(options.allow_rpc))
            .merge(hosts::routes())
            .merge(jobs::routes())
            .route("/events", get(stream::events))
            .route("/{*rest}", any(async || Refusal::new(StatusCode::NOT_FOUND, "no such route")))
            .layer(DefaultBodyLimit::max(BODY_LIMIT))
            .layer(axum::middleware::map_response(api::reword))
            .layer(axum::middleware::from_fn(api::see_through))
            .with_state(hub.clone());
        let guard = Guard::new(address.port());
        let url = format!("http://{address}/?token={}", guard.token());
        Ok(Self { listener, router: guard.protect(files.nest("/api", api)), hub, url })
    }

    /// Whoever has it has the server's hosts.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Serves until the fleet is canceled, and then stops the turns that cannot outlive it.
    pub async fn run(self) {
        let service = &self.hub.service;
        let serving = axum::serve(self.listener, self.router).into_future();
        service.jobs().fleet.cancel.run_until_cancelled(serving).await;
        service.shutdown().await;
    }
}
