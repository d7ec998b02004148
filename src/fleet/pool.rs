//! The fleet's one pool of connections to hosts. Each run, and each server for its raw calls, gets
//! its connections through a [`PoolClient`].
//!
//! Two clients never share a connection: a run that is stopped closes its connection's session, and
//! asks the connection whether anything had started, which must cover that run's work alone.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tokio::task::JoinSet;

use crate::inventory::{Host, HostName};
use crate::session::{ConnectOptions, HostConnection};

pub struct ConnectionPool {
    pub(super) options: ConnectOptions,
    next_client_id: AtomicU64,
    by_client: Mutex<HashMap<u64, HashMap<ConnectionKey, SharedConnection>>>,
}

/// Dropping a client takes its connections out of the pool. Each closes when its last call has ended.
pub(super) struct PoolClient {
    pool: Arc<ConnectionPool>,
    id: u64,
    closing: JoinSet<bool>,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) enum ConnectionKey {
    /// A host's index in a run, which can have one name several times with different settings.
    Index(usize),
    Name(HostName),
}

struct SharedConnection {
    host: Arc<Host>,
    connection: HostConnection,
    users: usize,
}

impl ConnectionPool {
    pub(super) fn new(options: ConnectOptions) -> Arc<Self> {
        Arc::new(Self { options, next_client_id: AtomicU64::new(0), by_client: Mutex::default() })
    }

    pub(super) fn new_client(self: &Arc<Self>) -> PoolClient {
        let id = self.next_client_id.fetch_add(1, Ordering::Relaxed);
        PoolClient { pool: self.clone(), id, closing: JoinSet::new() }
    }
}

impl PoolClient {
    /// The connection under `key`. It is replaced if it was made with other settings than `host`'s.
    pub fn acquire(&self, key: ConnectionKey, host: &Arc<Host>) -> HostConnection {
        let mut by_client = self.pool.by_client.lock().unwrap();
        let open = by_client.entry(self.id).or_default();
        let current = open.remove(&key).filter(|shared| shared.host == *host);
        let shared = open.entry(key).or_insert(current.unwrap_or_else(|| {
            let options = self.pool.options.clone();
            let connection = HostConnection::new(host.route.clone(), host.launch.clone(), options);
            SharedConnection { host: host.clone(), connection, users: 0 }
        }));
        shared.users += 1;
        shared.connection.clone()
    }

    /// Undoes one [`Self::acquire`]. After the last, the connection closes in the background.
    pub fn release(&mut self, key: ConnectionKey) {
        let mut by_client = self.pool.by_client.lock().unwrap();
        let open = by_client.entry(self.id).or_default();
        let Some(shared) = open.remove(&key) else { return };
        if shared.users > 1 {
            open.insert(key, SharedConnection { users: shared.users - 1, ..shared });
        } else {
            self.closing.spawn(async move { shared.connection.close().await });
        }
    }

    /// Forgets the connections to all other hosts. Each closes when its last call has ended.
    pub fn retain_hosts(&self, hosts: &[Host]) {
        if let Some(open) = self.pool.by_client.lock().unwrap().get_mut(&self.id) {
            open.retain(|_, shared| hosts.iter().any(|host| host.name == shared.host.name));
        }
    }

    /// Closes this client's connections, and waits for their processes to exit.
    pub async fn close(mut self) {
        for SharedConnection { connection, .. } in self.take_all().into_values() {
            self.closing.spawn(async move { connection.close().await });
        }
        std::mem::take(&mut self.closing).join_all().await;
    }

    fn take_all(&self) -> HashMap<ConnectionKey, SharedConnection> {
        self.pool.by_client.lock().unwrap().remove(&self.id).unwrap_or_default()
    }
}

impl Drop for PoolClient {
    fn drop(&mut self) {
        self.take_all();
    }
}
