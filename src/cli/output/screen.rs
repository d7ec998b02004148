//! The terminal, which progress, results and questions share. A question holds a lock until it is
//! answered, so that nothing is printed over it.

use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;

use console::Term;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::termios::{self, OptionalActions, QueueSelector, Termios};
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::cli::CommandExit;
use crate::text::printable;
use crate::transport::ssh::{AnswerEcho, QuestionAsker};

pub struct TerminalScreen {
    bars: MultiProgress,
    bar: ProgressBar,
    lock: std::sync::Arc<Mutex<()>>,
    /// Where the answers to questions are read. `None` if there is nobody to ask.
    keyboard: Option<File>,
    /// The terminal's settings at the start. An interrupted password prompt would leave echo off.
    modes: Option<Termios>,
}

pub(super) type ScreenLock = OwnedMutexGuard<()>;

impl TerminalScreen {
    /// `is_server` says that another program speaks a protocol on stdin, and owns any terminal.
    pub fn new(shows_progress: bool, is_server: bool) -> Self {
        let target =
            if shows_progress { ProgressDrawTarget::stderr } else { ProgressDrawTarget::hidden };
        let bars = MultiProgress::with_draw_target(target());
        let only_message = ProgressStyle::with_template("{msg}").expect("the template is valid");
        let bar = bars.add(ProgressBar::no_length().with_style(only_message));
        let keyboard = open_keyboard(is_server);
        tracing::trace!(can_ask = keyboard.is_some(), "looked for a terminal to ask questions on");
        let modes = keyboard.as_ref().and_then(|keyboard| termios::tcgetattr(keyboard).ok());
        Self { bars, bar, lock: Default::default(), keyboard, modes }
    }

    pub fn can_ask(&self) -> bool {
        self.keyboard.is_some()
    }

    /// Drops what has been typed so far, so that an earlier "yes" does not answer a new question.
    pub fn discard_typed(&self) {
        if let Some(keyboard) = &self.keyboard {
            let _ = termios::tcflush(keyboard, QueueSelector::IFlush);
        }
    }

    /// The next line, if a whole one has been typed. The end of input reads as an empty line.
    pub(super) fn typed_line(&self) -> Option<String> {
        let keyboard = self.keyboard.as_ref()?;
        let ready = poll(&mut [PollFd::new(keyboard, PollFlags::IN)], Some(&Timespec::default()));
        ready.ok().filter(|ready| *ready > 0)?;
        // A terminal gives one whole line for each read.
        let mut line = [0; 4096];
        let length = rustix::io::read(keyboard, &mut line).unwrap_or(0);
        Some(String::from_utf8_lossy(&line[..length]).into_owned())
    }

    /// Writes printable lines to stderr, blocking until any open question is answered.
    pub fn print_notice(&self, lines: &str) {
        let _lock = self.lock.blocking_lock();
        self.clear();
        super::write_stderr(lines);
    }

    /// Restores the terminal's settings and exits.
    pub fn exit(&self, exit: CommandExit) -> ! {
        if let Some((keyboard, modes)) = self.keyboard.as_ref().zip(self.modes.as_ref())
            && self.try_lock().is_none()
            && termios::tcgetattr(keyboard).is_ok_and(|now| now.local_modes != modes.local_modes)
        {
            let _ = termios::tcsetattr(keyboard, OptionalActions::Now, modes);
        }
        std::process::exit(exit as i32)
    }

    pub(super) fn shows_progress(&self) -> bool {
        !self.bars.is_hidden()
    }

    /// `None` while a question is being asked.
    pub(super) fn try_lock(&self) -> Option<ScreenLock> {
        self.lock.clone().try_lock_owned().ok()
    }

    pub(super) fn draw(&self, _: &ScreenLock, text: String) {
        self.bar.set_message(text);
    }

    /// Erases the progress display until the next [`Self::draw`].
    pub(super) fn clear(&self) {
        let _ = self.bars.clear();
    }
}

impl QuestionAsker for TerminalScreen {
    fn ask(&self, question: &str, echo: AnswerEcho) -> Option<String> {
        let _lock = self.lock.blocking_lock();
        self.clear();
        let terminal = Term::stderr();
        terminal.write_str(&printable(question)).ok()?;
        match echo {
            AnswerEcho::Hidden => terminal.read_secure_line().ok(),
            AnswerEcho::Shown => BufReader::new(self.keyboard.as_ref()?).lines().next()?.ok(),
        }
    }
}

/// Questions go to stderr, which must be a terminal. If a pipe or a file takes up stdin, the answers
/// are read from that terminal, as `ssh` reads them. A stdin of `/dev/null` means "do not ask".
fn open_keyboard(is_server: bool) -> Option<File> {
    let stdin = File::from(std::io::stdin().as_fd().try_clone_to_owned().ok()?);
    let stderr = std::io::stderr();
    if stdin.is_terminal() {
        return stderr.is_terminal().then_some(stdin);
    }
    // `getpgrp` must come second: it panics if the group lies outside our PID namespace.
    let is_foreground = termios::tcgetpgrp(&stderr).ok()? == rustix::process::getpgrp();
    if is_server || !is_foreground || stdin.metadata().ok()?.file_type().is_char_device() {
        return None;
    }
    // The device is opened by its own name, because macOS cannot poll `/dev/tty`.
    let device = termios::ttyname(&stderr, Vec::new()).ok()?;
    rustix::fs::open(device, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok().map(File::from)
}
