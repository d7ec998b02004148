//! A TCP relay that simulates a network which can be cut or frozen.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::watch;

use crate::wait::BackgroundServer;

pub struct Relay {
    /// The address to connect to: the server's IP address with the relay's port.
    pub address: SocketAddr,
    state: watch::Sender<RelayState>,
    _service: BackgroundServer,
}

#[derive(Clone, Copy, Default)]
struct RelayState {
    down: bool,
    /// Connections whose number is at most this are frozen.
    frozen: usize,
    /// Counted, so that a cut ends its connections even if it is restored at once.
    cuts: usize,
    connections: usize,
}

impl Relay {
    pub fn start(server: SocketAddr) -> Self {
        let state = watch::Sender::<RelayState>::default();
        let shared = state.clone();
        let (address, _service) =
            BackgroundServer::start((server.ip(), 0).into(), async move |listener| {
                while let Ok((client, _)) = listener.accept().await {
                    shared.send_modify(|state| state.connections += 1);
                    let number = shared.borrow().connections;
                    tokio::spawn(relay_connection(client, number, server, shared.subscribe()));
                }
            });
        Self { address, state, _service }
    }

    /// Closes every connection, and each new one, until [`restore`](Self::restore).
    pub fn cut(&self) {
        self.state.send_modify(|state| {
            state.down = true;
            state.cuts += 1;
        });
    }

    /// Passes nothing on and closes nothing, until [`restore`](Self::restore).
    pub fn freeze(&self) {
        self.state.send_modify(|state| state.frozen = usize::MAX);
    }

    /// Like [`freeze`](Self::freeze), but connections that are made later work.
    pub fn freeze_those_open(&self) {
        self.state.send_modify(|state| state.frozen = state.connections);
    }

    pub fn restore(&self) {
        self.state.send_modify(|state| {
            state.down = false;
            state.frozen = 0;
        });
    }

    /// How many connections have been made so far.
    pub fn connections(&self) -> usize {
        self.state.borrow().connections
    }
}

async fn relay_connection(
    mut client: TcpStream,
    number: usize,
    server: SocketAddr,
    state: watch::Receiver<RelayState>,
) {
    let cuts = state.borrow().cuts;
    let mut changes = state.clone();
    let both_ways = async {
        let mut server = TcpStream::connect(server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let client = client.split();
        let server = server.split();
        tokio::try_join!(
            copy(client.0, server.1, number, state.clone()),
            copy(server.0, client.1, number, state)
        )
    };
    tokio::select! {
        biased;
        _ = changes.wait_for(|state| state.down || state.cuts != cuts) => {}
        _ = both_ways => {}
    }
}

async fn copy(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    number: usize,
    mut state: watch::Receiver<RelayState>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 1 << 15];
    loop {
        let read = from.read(&mut buffer).await;
        let _ = state.wait_for(|state| number > state.frozen).await;
        match read? {
            0 => return to.shutdown().await,
            count => to.write_all(&buffer[..count]).await?,
        }
    }
}
