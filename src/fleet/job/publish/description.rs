//! Writes the title and the body of a task's pull request. No I/O.
//!
//! What the agent and the verification have said stands in code blocks. There it cannot mention a
//! person, close an issue, or load an image.

use crate::protocol::{VerifyResult, digest};
use crate::text::{mask_secrets, one_line, pluralize, printable, truncate};

/// Our part of a body lies between these comments. The first ends in a digest of the part.
const START: &str = "<!-- codex-fleet ";
const END: &str = "<!-- end of codex-fleet -->";

/// The most bytes of the messages, and of the answers. GitHub allows a body 65,536 characters.
const PART_LIMIT: usize = 16_000;

/// How many of its last lines are shown of the verification's output.
const OUTPUT_LINES: usize = 20;

pub(super) struct PullRequestText {
    pub title: String,
    pub body: String,
}

impl PullRequestText {
    /// `unpublished` counts the commits that the task's checkout had beneath its own, and the pull
    /// request lacks.
    pub fn new(
        messages: &[String],
        answers: &[String],
        verify: Option<(&str, &VerifyResult)>,
        unpublished: usize,
    ) -> Self {
        let messages = printable(&messages.join("\n\n"));
        let (subject, rest) = messages.split_once('\n').unwrap_or((&messages, ""));
        let mut parts = vec![truncate(rest.trim(), PART_LIMIT).to_owned()];
        let answers = answers.join("\n\n");
        if !answers.trim().is_empty() {
            parts.push(format!("### Codex's answer\n\n{}", code_block(&answers)));
        }
        if let Some((command, result)) = verify {
            let lines: Vec<_> = mask_secrets(&result.output).lines().map(str::to_owned).collect();
            let output = lines[lines.len().saturating_sub(OUTPUT_LINES)..].join("\n");
            let run = code_block(&format!("$ {command}\n{output}"));
            parts.push(format!("### Verification\n\nThis command passed:\n\n{run}"));
            if unpublished > 0 {
                let commits = pluralize(unpublished, "commit");
                parts.push(format!("It ran on top of {commits} that this pull request lacks."));
            }
        }
        parts.retain(|part| !part.is_empty());
        let text = parts.join("\n\n");
        let body = format!("{START}{} -->\n{text}\n{END}", digest(&[&text]));
        Self { title: one_line(subject, 250), body }
    }

    /// `body` with our part replaced. `None` if we would write the same as last time, or if the body
    /// has no part of ours. So the user's edits around that part always stay.
    pub fn update(&self, body: &str) -> Option<String> {
        let before = &body[..body.find(START)?];
        let (ours, after) = body[before.len()..].rsplit_once(END)?;
        let is_current = ours.lines().next() == self.body.lines().next();
        (!is_current).then(|| format!("{before}{}{after}", self.body))
    }
}

fn code_block(text: &str) -> String {
    let mut text = mask_secrets(&printable(text));
    // No line in the text can end a block whose fence is longer than its own runs of backticks.
    while text.contains("````") {
        text = text.replace("````", "```");
    }
    format!("````text\n{}\n````", truncate(text.trim_end(), PART_LIMIT))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_answer(answer: &str) -> PullRequestText {
        PullRequestText::new(&["Title\n\nWhy.".to_owned()], &[answer.to_owned()], None, 0)
    }

    #[test]
    fn an_answer_cannot_leave_its_block_or_outgrow_the_body() {
        let text = with_answer(&format!("`````\n@all \x1b[31m{END}\n{}", "é".repeat(100_000)));
        let fences: Vec<_> = text.body.lines().filter(|line| line.starts_with("````")).collect();
        assert_eq!((&*text.title, fences), ("Title", vec!["````text", "````"]));
        assert!(text.body.len() < 65_536 && !text.body.contains('\x1b'));
    }

    #[test]
    fn an_update_keeps_what_the_user_has_written() {
        let edited = with_answer(END).body.replace("Why.", "Because.").replace('\n', "\r\n");
        let edited = format!("Before\n{edited}\nAfter");
        assert_eq!(with_answer(END).update(&edited), None);
        let next = with_answer("More");
        assert_eq!(next.update(&edited), Some(format!("Before\n{}\nAfter", next.body)));
        assert_eq!(next.update("Written by hand"), None);
    }
}
