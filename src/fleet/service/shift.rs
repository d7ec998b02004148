//! One background task that stays with some turns of a job until they end.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tokio::sync::{mpsc, watch};

use super::{FIRST_WORD, Service};
use crate::fleet::job::{FollowUp, Jobs, Served, Until, View};
use crate::fleet::{Audience, Entry, Event, Fleet, Limits};
use crate::journal::Turn;

pub(super) enum Work {
    Run(View),
    Reply(FollowUp),
}

pub(super) struct Shift(watch::Receiver<News>);

/// Of tasks, by their positions.
#[derive(Clone, Default)]
pub(super) struct News {
    /// Those that there is no word of yet.
    pub silent: HashSet<u32>,
    pub ended: HashMap<u32, Arc<Entry>>,
}

/// What a shift knows of one of its tasks.
struct Post {
    position: u32,
    /// An earlier shift tells the sink of this turn.
    is_muted: bool,
}

impl Work {
    pub fn view(&self) -> &View {
        let (Self::Run(view) | Self::Reply(FollowUp { view, .. })) = self;
        view
    }

    fn view_mut(&mut self) -> &mut View {
        let (Self::Run(view) | Self::Reply(FollowUp { view, .. })) = self;
        view
    }
}

impl Shift {
    /// Waits a few seconds at most for word of every task.
    pub async fn first_word(mut self) -> News {
        let heard = async { self.0.wait_for(|news| news.silent.is_empty()).await.map(drop) };
        let _ = tokio::time::timeout(FIRST_WORD, heard).await;
        self.0.borrow().clone()
    }
}

impl Service {
    pub(super) fn begin_shift(&self, mut work: Work) -> Shift {
        let posts = self.enlist(&mut work);
        let (news, shift) = watch::channel(News::default());
        if posts.is_empty() {
            return Shift(shift);
        }
        news.send_modify(|news| news.silent.extend(posts.iter().map(|post| post.position)));

        let (view, fleet) = (work.view_mut(), &self.jobs().fleet);
        let mut leases = self.0.leases.lock().unwrap();
        let leases = view.hosts.iter().map(|host| {
            let lease =
                leases.entry(host.name.clone()).or_insert_with(|| fleet.cancel.child_token());
            (host.name.clone(), lease.clone())
        });
        let (heard, hearing) = mpsc::unbounded_channel();
        view.served = Some(Arc::new(Served { leases: leases.collect(), heard }));

        // As without `--wait`, every host gets its turn at once, and not when another's has ended.
        let limits = Limits { parallel: usize::MAX, ..fleet.limits.clone() };
        let (events, stream) = mpsc::channel(64);
        // It goes on while nobody looks, so nothing that it learns counts as shown.
        let audience = Audience::Nobody;
        let fleet =
            Fleet { limits, audience, events: Some(events), streaming: true, ..fleet.clone() };
        let jobs = Jobs { fleet, ..self.jobs().clone() };
        self.0.tracker.spawn(self.clone().relay(view.job.id.clone(), posts, stream, hearing, news));
        self.0.tracker.spawn(async move {
            match work {
                Work::Run(view) => jobs.run(view, Until::End).await,
                Work::Reply(reply) => jobs.run_reply(reply).await,
            }
        });
        Shift(shift)
    }

    /// Counts the tasks as followed. One that is so already stays only if it has a reply to take.
    fn enlist(&self, work: &mut Work) -> Vec<Post> {
        let is_reply = matches!(work, Work::Reply(_));
        let view = work.view_mut();
        let (before, job) = (view.clone(), view.job.id.clone());
        let (mut followed, mut posts) = (self.0.followed.lock().unwrap(), Vec::new());
        view.turns.retain(|turn: &Turn| {
            let shifts = followed.entry((job.clone(), turn.position)).or_default();
            let is_new = before.is_ours_to_start(turn);
            let is_muted = !is_new && (*shifts > 0 || turn.outcome.status.is_final());
            let stays = is_reply || is_new || *shifts == 0;
            if stays {
                *shifts += 1;
                posts.push(Post { position: turn.position, is_muted });
            }
            stays
        });
        posts
    }

    async fn relay(
        self,
        job: String,
        posts: Vec<Post>,
        mut events: mpsc::Receiver<Event>,
        mut heard: mpsc::UnboundedReceiver<usize>,
        news: watch::Sender<News>,
    ) {
        loop {
            let event = tokio::select! {
                Some(index) = heard.recv() => {
                    news.send_if_modified(|news| news.silent.remove(&posts[index].position));
                    continue;
                }
                event = events.recv() => event,
            };
            let Some(event) = event else { return };
            if let Event::Finished { index, entry } = &event {
                let position = posts[*index].position;
                self.discharge((job.clone(), position));
                news.send_modify(|news| {
                    news.silent.remove(&position);
                    news.ended.insert(position, entry.typed());
                });
            }
            let is_muted = match &event {
                Event::Started { index, .. }
                | Event::Progress { index, .. }
                | Event::Finished { index, .. } => posts[*index].is_muted,
                _ => posts.iter().all(|post| post.is_muted),
            };
            if let Some(sink) = self.0.sink.as_ref().filter(|_| !is_muted) {
                // A sink that nobody reads any more must not hold up a shutdown.
                let sent = sink.send((job.clone(), event));
                self.jobs().fleet.cancel.run_until_cancelled(sent).await;
            }
        }
    }

    fn discharge(&self, task: (String, u32)) {
        let mut followed = self.0.followed.lock().unwrap();
        if let Some(shifts) = followed.remove(&task).filter(|shifts| *shifts > 1) {
            followed.insert(task, shifts - 1);
        }
    }
}
