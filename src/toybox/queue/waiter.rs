//! The one process that waits for a workspace's orders: it starts each when it falls due, records
//! its result, and exits when none is left.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;

use super::Queue;
use super::attempt::Stage;
use super::orders::{Order, Orders};
use crate::protocol::{Code, Fault};
use crate::session::Site;
use crate::toybox::Config;
use crate::turn;
use crate::workspace::{self, Removal, TaskAddress};

/// The clock is read this often, as a timer would not notice a suspend or a change of time.
const TICK: Duration = Duration::from_millis(200);

/// How often orders that are not due are checked against the queue, which others can change.
const REVIEW: Duration = Duration::from_secs(30);

/// How long an order rests that could not be moved on, as on a full disk.
const REST: Duration = Duration::from_secs(2);

/// The waiter holds this file's lock. In it is the id of the process that last asked for the post.
const POST: &str = "waiter";

/// All that is kept in memory of an order.
struct Slip {
    due: Timestamp,
    slots: usize,
    is_running: bool,
    rests_until: Instant,
}

struct Waiter {
    config: Config,
    orders: Orders,
    slips: HashMap<String, Slip>,
}

/// Serves the orders of the workspace in `config`. A waiter that is there already gives way, so
/// that turns get the environment and the program of the newest.
pub async fn wait(config: Config) -> Result<(), Fault> {
    // It fails only if we lead a process group already, and then we are detached enough.
    let _ = rustix::process::setsid();
    let orders = Orders::new(&config.home, config.workspace());
    let post = orders.file(POST)?;
    let own = std::process::id().to_be_bytes();
    let has_asked = post.write_all_at(&own, 0).is_ok();
    let is_replaced = || {
        let mut newest = own;
        has_asked && post.read_exact_at(&mut newest, 0).is_ok() && newest != own
    };
    let mut waiter = Waiter { config, orders, slips: HashMap::new() };
    // Whoever adds an order while we hold the post counts on us, so we look again after we let go.
    while !is_replaced() && !waiter.orders.names()?.is_empty() {
        if post.try_lock().is_err() {
            tokio::time::sleep(TICK / 8).await;
            continue;
        }
        waiter.serve(is_replaced).await?;
        post.unlock().map_err(|error| Fault::storage(&waiter.orders.folder(), error))?;
    }
    Ok(())
}

/// How many intents, in any workspace, wait for this machine to start them or to record their results.
pub fn waiting_intents(config: &Config) -> Result<usize, Fault> {
    let mut count = 0;
    for orders in Orders::all(&config.home)? {
        let _lock = orders.lock()?;
        for name in orders.names()? {
            let Some(order) = orders.get(&name)? else { continue };
            let stage = Queue::of_order(config, &order).settle(&order);
            count += usize::from(matches!(stage, Ok(Stage::Waiting) | Err(_)));
        }
    }
    Ok(count)
}

/// Starts a waiter if there are orders and no waiter.
pub fn wake(config: &Config) -> Result<(), Fault> {
    let orders = Orders::new(&config.home, config.workspace());
    if !orders.folder().exists() || !is_free(&orders.file(POST)?) || orders.names()?.is_empty() {
        return Ok(());
    }
    spawn(config)
}

pub(super) fn spawn(config: &Config) -> Result<(), Fault> {
    config.spawn(&["wait", "--cwd", config.workspace()], Stdio::null())
}

fn is_free(post: &File) -> bool {
    post.try_lock_shared().is_ok() && post.unlock().is_ok()
}

impl Waiter {
    async fn serve(&mut self, is_replaced: impl Fn() -> bool) -> Result<(), Fault> {
        let mut reviewed = None::<Instant>;
        let mut listed = None;
        while !is_replaced() {
            let is_review = reviewed.is_none_or(|at| at.elapsed() > REVIEW);
            let changed = self.orders.folder().metadata().and_then(|it| it.modified()).ok();
            if is_review || listed.is_none() || changed != listed {
                // A second change within one tick of the file system's clock would not show.
                listed = changed.filter(|at: &SystemTime| at.elapsed().is_ok_and(|it| it > REST));
                self.list(is_review).await?;
            }
            if is_review {
                reviewed = Some(Instant::now());
            }
            self.advance().await;
            if self.slips.is_empty() {
                break;
            }
            tokio::time::sleep(TICK).await;
        }
        Ok(())
    }

    async fn list(&mut self, is_review: bool) -> Result<(), Fault> {
        let mut known = std::mem::take(&mut self.slips);
        for name in self.orders.names()? {
            match known.remove(&name).filter(|_| !is_review) {
                Some(slip) => drop(self.slips.insert(name, slip)),
                None => self.step(name, false).await,
            }
        }
        Ok(())
    }

    /// Only as many start as have a slot, so that the rest cost no process and outlast a reboot.
    async fn advance(&mut self) {
        let now = Timestamp::now();
        let clock = Instant::now();
        let mut ready: Vec<_> = (self.slips.iter())
            .filter(|(_, slip)| slip.rests_until <= clock && (slip.is_running || slip.due <= now))
            .map(|(name, slip)| (!slip.is_running, slip.due, name.clone(), slip.slots))
            .collect();
        ready.sort_unstable();
        let mut running = 0;
        for (is_waiting, _, name, slots) in ready {
            if !is_waiting || running < slots {
                self.step(name.clone(), is_waiting).await;
                running += usize::from(self.slips.get(&name).is_some_and(|slip| slip.is_running));
            }
        }
    }

    async fn step(&mut self, name: String, may_start: bool) {
        let mut slip =
            Slip { due: Timestamp::MAX, slots: 1, is_running: false, rests_until: Instant::now() };
        let mut step = || {
            let _lock = self.orders.lock()?;
            let Some(order) = self.orders.get(&name)? else { return Ok(None) };
            slip.due = order.due;
            slip.slots = order.terms.slots.max(1);
            let queue = Queue::of_order(&self.config, &order);
            let stage = match queue.settle(&order)? {
                Stage::Waiting if may_start => queue.start(&order).inspect_err(|fault| {
                    if order.trouble.as_ref() != Some(fault) {
                        let _ = self
                            .orders
                            .put(&Order { trouble: Some(fault.clone()), ..order.clone() });
                    }
                })?,
                stage => stage,
            };
            Ok::<_, Fault>(Some((order, stage)))
        };
        match step() {
            Ok(None | Some((_, Stage::Dropped))) => {
                self.slips.remove(&name);
                return;
            }
            Ok(Some((order, Stage::Ended(code)))) => {
                tracing::debug!(id = order.intent.id, ?code, "recorded the result of an intent");
                self.slips.remove(&name);
                return clear_up(&order, code).await;
            }
            Ok(Some((_, Stage::Running))) => slip.is_running = true,
            Ok(Some((_, Stage::Waiting))) if !may_start => {}
            Ok(Some((_, Stage::Waiting))) | Err(_) => slip.rests_until += REST,
        }
        self.slips.insert(name, slip);
    }
}

/// Removes what a turn has left: its snapshots, and its processes if its runner died.
pub(super) async fn clear_up(order: &Order, code: Option<Code>) {
    let site = Site::here(order.launch.clone());
    let id = order.attempt();
    if code == Some(Code::RunnerLost) {
        let _ = turn::sweep(&site, &id).await;
    }
    let address = TaskAddress { site: &site, checkout_id: &id, folder: None };
    if let Ok(permit) = Box::pin(workspace::check_prune(address, Removal::Forced)).await {
        let _ = Box::pin(permit.remove()).await;
    }
}
