//! The fleet's connections to hosts. Every connection that the controller uses is made here.
//!
//! Each run has its own pool, and a server has one more for raw calls. Runs do not share a
//! connection, because a run that is stopped asks its connection which processes it had started.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use tokio::task::JoinSet;

use crate::inventory::Host;
use crate::session::{ConnectOptions, HostConnection};

pub(super) struct ConnectionPool<Key> {
    options: ConnectOptions,
    open: HashMap<Key, SharedConnection>,
    closing: JoinSet<bool>,
}

struct SharedConnection {
    host: Arc<Host>,
    connection: HostConnection,
    users: usize,
}

impl<Key: Eq + Hash> ConnectionPool<Key> {
    pub fn new(options: ConnectOptions) -> Self {
        Self { options, open: HashMap::new(), closing: JoinSet::new() }
    }

    /// The connection under `key`. It is replaced if it was made with other settings than `host`'s.
    pub fn acquire(&mut self, key: Key, host: &Arc<Host>) -> HostConnection {
        let current = self.open.remove(&key).filter(|shared| shared.host == *host);
        let shared = self.open.entry(key).or_insert(current.unwrap_or_else(|| SharedConnection {
            host: host.clone(),
            connection: HostConnection::new(
                host.route.clone(),
                host.launch.clone(),
                self.options.clone(),
            ),
            users: 0,
        }));
        shared.users += 1;
        shared.connection.clone()
    }

    /// Undoes one [`Self::acquire`]. After the last, the connection closes in the background.
    pub fn release(&mut self, key: &Key) {
        let Some(shared) = self.open.get_mut(key) else { return };
        shared.users -= 1;
        if shared.users == 0 {
            let connection = shared.connection.clone();
            self.open.remove(key);
            self.closing.spawn(async move { connection.wait_for_exits().await });
        }
    }

    /// Forgets the connections to all other hosts. Each closes when its last call has ended.
    pub fn retain_hosts(&mut self, hosts: &[Host]) {
        self.open.retain(|_, shared| hosts.iter().any(|host| host.name == shared.host.name));
    }

    /// Closes every connection, and waits for their processes to exit.
    pub async fn close(mut self) {
        for SharedConnection { connection, .. } in self.open.into_values() {
            self.closing.spawn(async move { connection.wait_for_exits().await });
        }
        self.closing.join_all().await;
    }
}
