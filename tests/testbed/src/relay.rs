//! A TCP relay that simulates a network which can be slow, cut or frozen, and counts its bytes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use crate::wait::BackgroundServer;

pub struct Relay {
    /// The address to connect to: the server's IP address with the relay's port.
    pub address: SocketAddr,
    state: watch::Sender<RelayState>,
    bytes: Arc<AtomicU64>,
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
    delay: Duration,
}

impl Relay {
    pub fn start(server: SocketAddr) -> Self {
        let state = watch::Sender::<RelayState>::default();
        let shared = state.clone();
        let bytes = Arc::<AtomicU64>::default();
        let counted = bytes.clone();
        let (address, _service) =
            BackgroundServer::start((server.ip(), 0).into(), async move |listener| {
                while let Ok((client, _)) = listener.accept().await {
                    shared.send_modify(|state| state.connections += 1);
                    let number = shared.borrow().connections;
                    let state = shared.subscribe();
                    tokio::spawn(relay_connection(client, number, server, state, counted.clone()));
                }
            });
        Self { address, state, bytes, _service }
    }

    /// Holds back all bytes for this long in each direction, so a round trip takes twice as long.
    pub fn set_delay(&self, one_way: Duration) {
        self.state.send_modify(|state| state.delay = one_way);
    }

    /// How many bytes have been passed on so far, in both directions together.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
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
    bytes: Arc<AtomicU64>,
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
            copy(client.0, server.1, number, state.clone(), &bytes),
            copy(server.0, client.1, number, state, &bytes)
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
    bytes: &AtomicU64,
) -> std::io::Result<()> {
    // Reading goes on while earlier chunks are held back, so a delay does not limit the throughput.
    let (sender, mut in_flight) = mpsc::channel(1024);
    let settings = state.clone();
    let receive = async {
        let mut buffer = vec![0; 1 << 15];
        loop {
            let chunk = from.read(&mut buffer).await.map(|count| buffer[..count].to_vec());
            let is_last = !chunk.as_ref().is_ok_and(|chunk| !chunk.is_empty());
            let due = Instant::now() + settings.borrow().delay;
            if sender.send((due, chunk)).await.is_err() || is_last {
                return Ok(());
            }
        }
    };
    let deliver = async {
        while let Some((due, chunk)) = in_flight.recv().await {
            if due > Instant::now() {
                tokio::time::sleep_until(due).await;
            }
            let _ = state.wait_for(|state| number > state.frozen).await;
            let chunk = chunk?;
            if chunk.is_empty() {
                break;
            }
            bytes.fetch_add(chunk.len() as u64, Ordering::Relaxed);
            to.write_all(&chunk).await?;
        }
        to.shutdown().await
    };
    tokio::try_join!(receive, deliver).map(drop)
}
