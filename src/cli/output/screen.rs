//! The terminal, which progress, results, logs and questions take turns at.

use std::io::IsTerminal;

use console::Term;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::cli::{Exit, Global};
use crate::text::printable;
use crate::transport::ssh::{Echo, Prompter};

pub struct Screen {
    bars: MultiProgress,
    bar: ProgressBar,
    floor: std::sync::Arc<Mutex<()>>,
    /// How the terminal was set when we came, since a password prompt can be interrupted.
    modes: Option<Termios>,
}

/// The right to write to the terminal.
pub(super) type Floor = OwnedMutexGuard<()>;

impl Screen {
    pub fn new(global: &Global) -> Self {
        if global.no_color {
            console::set_colors_enabled(false);
            console::set_colors_enabled_stderr(false);
        }
        // Log lines and a display that redraws itself do not mix.
        let target = match global.verbose {
            0 => ProgressDrawTarget::stderr(),
            more => {
                let ours = if more == 1 { Level::DEBUG } else { Level::TRACE };
                let filter = Targets::new().with_target("codex_fleet", ours);
                let log = tracing_subscriber::fmt::layer()
                    .with_writer(std::io::stderr)
                    .with_target(false);
                let log = log
                    .with_ansi(console::colors_enabled_stderr())
                    .with_timer(tracing_subscriber::fmt::time::uptime());
                tracing_subscriber::registry().with(log).with(filter).init();
                ProgressDrawTarget::hidden()
            }
        };
        let bars = MultiProgress::with_draw_target(target);
        let bar = bars.add(
            ProgressBar::no_length()
                .with_style(ProgressStyle::with_template("{msg}").expect("it is valid")),
        );
        Self {
            bars,
            bar,
            floor: Default::default(),
            modes: termios::tcgetattr(std::io::stdin()).ok(),
        }
    }

    /// Whether there is a person to put a question to.
    pub fn can_ask(&self) -> bool {
        std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
    }

    /// Writes printable lines to stderr, after any question that is being asked. It blocks.
    pub fn tell(&self, lines: &str) {
        let _floor = self.floor.blocking_lock();
        self.clear();
        super::err(lines);
    }

    /// Ends the process, with the terminal as it was.
    pub fn leave(&self, exit: Exit) -> ! {
        let now = termios::tcgetattr(std::io::stdin()).ok();
        if let Some((modes, _)) = self
            .modes
            .as_ref()
            .zip(now)
            .filter(|(then, now)| then.local_modes != now.local_modes && self.is_asking())
        {
            let _ = termios::tcsetattr(std::io::stdin(), OptionalActions::Now, modes);
        }
        std::process::exit(exit as i32)
    }

    pub(super) fn shows_progress(&self) -> bool {
        !self.bars.is_hidden()
    }

    /// `None` while a question is being asked.
    pub(super) fn floor(&self) -> Option<Floor> {
        self.floor.clone().try_lock_owned().ok()
    }

    pub(super) fn draw(&self, _: &Floor, text: String) {
        self.bar.set_message(text);
    }

    /// Takes the progress away until it is next drawn.
    pub(super) fn clear(&self) {
        let _ = self.bars.clear();
    }

    fn is_asking(&self) -> bool {
        self.floor().is_none()
    }
}

impl Prompter for Screen {
    fn ask(&self, question: &str, echo: Echo) -> Option<String> {
        let _floor = self.floor.blocking_lock();
        self.clear();
        let terminal = Term::stderr();
        terminal.write_str(&printable(question)).ok()?;
        match echo {
            Echo::Hidden => terminal.read_secure_line().ok(),
            Echo::Shown => std::io::stdin().lines().next()?.ok(),
        }
    }
}
