//! Cuts a tool's result to what an agent can read at once, and keeps the whole for `fleet_more`.
//!
//! Later pages come from memory, so they agree with the first, and nothing is run or asked again. The
//! cursor `ID.ROW` gives the rows from that one on, and `ID.ROW.PART` gives the contents of one row.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::result::{NextCall, ResultRow, ToolResult, is_routine};
use super::size::{RESULT_COST, clip, cost, shorten, start_within};
use crate::protocol::{Fault, FaultCode};

const ROW_LIMIT: usize = 100;

/// No text is cut to less than this cost, so that ids and the start of an error stay.
const SHORTEST_TEXT: usize = 320;

const NOTE_COST: usize = 1200;

/// For `more`, and the notes that paging adds.
const PAGING_COST: usize = 1000;

/// A row is read in pieces of at most this cost, of which a page has several.
const PIECE_COST: usize = 4000;

/// How many results are kept, and what they may cost in all. The newest is always kept.
const KEPT_RESULTS: usize = 32;
const KEPT_COST: usize = 128 << 20;

#[derive(Default)]
pub struct ResultPages(Mutex<VecDeque<Arc<KeptResult>>>);

struct KeptResult {
    id: String,
    job: Option<String>,
    rows: Vec<ResultRow>,
    cost: usize,
}

impl ResultPages {
    pub fn first_page(&self, mut result: ToolResult) -> ToolResult {
        result.notes.iter_mut().for_each(|note| *note = shorten(note, NOTE_COST));
        let rows = std::mem::take(&mut result.results);
        let id = format!("{:08x}", fastrand::u32(..));
        let mut kept = KeptResult { id, job: result.job.clone(), cost: cost(&rows), rows };
        let budget = RESULT_COST.saturating_sub(cost(&result) + PAGING_COST);

        let leading = result.leading_rows;
        let mut page = kept.fit(0..leading, budget);
        if page.len() == leading {
            let budget = budget.saturating_sub(cost(&page));
            let others = leading..kept.rows.len();
            let mut rest = kept.fit(others.clone(), budget);
            if rest.len() < others.len() {
                kept.rows[leading..].sort_by_key(|row| is_routine(row.status));
                rest = kept.fit(others, budget);
            }
            page.extend(rest);
        }
        let result = kept.add_rows(result, 0, page);
        if result.more.is_some() || result.results.iter().any(|row| row.clipped) {
            self.keep(kept);
        }
        result
    }

    pub fn later_page(&self, cursor: &str) -> Result<ToolResult, Fault> {
        let unknown = || {
            Fault::new(FaultCode::NotFound, "this server has no such cursor, or no longer has it")
                .hint("for a job, codex_job_status gives the result again")
        };
        let mut words = cursor.split('.');
        let id = words.next();
        let results = self.0.lock().unwrap();
        let kept = results.iter().find(|kept| Some(&*kept.id) == id).ok_or_else(unknown)?.clone();
        drop(results);
        let numbers = words.map(str::parse).collect::<Result<Vec<usize>, _>>();
        let result = ToolResult { job: kept.job.clone(), ..ToolResult::default() };
        let budget = RESULT_COST - cost(&result) - PAGING_COST;
        match numbers.map_err(|_| unknown())?[..] {
            [row] if row < kept.rows.len() => {
                Ok(kept.add_rows(result, row, kept.fit(row..kept.rows.len(), budget)))
            }
            [row, piece] if row < kept.rows.len() => Ok(kept.add_parts(result, row, piece, budget)),
            _ => Err(unknown()),
        }
    }

    fn keep(&self, newest: KeptResult) {
        let mut results = self.0.lock().unwrap();
        let mut total = newest.cost;
        results.truncate(KEPT_RESULTS - 1);
        results.retain(|kept| {
            total += kept.cost;
            total <= KEPT_COST
        });
        results.push_front(Arc::new(newest));
    }
}

impl KeptResult {
    /// As many of these rows as fit. The longest texts and lists are cut first, so that one host's
    /// long answer does not shorten the others.
    fn fit(&self, range: std::ops::Range<usize>, budget: usize) -> Vec<ResultRow> {
        let wanted = range.take(ROW_LIMIT);
        let mut limit = budget.max(SHORTEST_TEXT);
        loop {
            let mut left = budget;
            let fits = |row: &ResultRow| {
                left.checked_sub(cost(row) + 2).map(|after| left = after).is_some()
            };
            let rows = wanted.clone().map(|index| self.cut(index, limit));
            let rows: Vec<_> = rows.take_while(fits).collect();
            if rows.len() == wanted.len() || limit == SHORTEST_TEXT {
                return rows;
            }
            limit = (limit * 7 / 8).max(SHORTEST_TEXT);
        }
    }

    fn cut(&self, index: usize, limit: usize) -> ResultRow {
        let row = &self.rows[index];
        let mut clipped = false;
        let mut part = |value: &Option<Value>| Some(clip(value.as_ref()?, limit, &mut clipped));
        let result = part(&row.result);
        let error = part(&row.error);
        let cursor = clipped.then(|| format!("{}.{index}.0", self.id));
        ResultRow { result, error, clipped, cursor, ..row.without_contents() }
    }

    fn add_rows(
        &self,
        mut result: ToolResult,
        first: usize,
        mut page: Vec<ResultRow>,
    ) -> ToolResult {
        // An object with very many members cannot be cut to fit.
        if let Some(row) = self.rows.get(first).filter(|_| page.is_empty()) {
            let cursor = Some(format!("{}.{first}.0", self.id));
            page.push(ResultRow { clipped: true, cursor, ..row.without_contents() });
        }
        if page.iter().any(|row| row.clipped) {
            result = result.note("fleet_more gives all of a `clipped` row, from its `cursor`.");
        }
        let end = first + page.len();
        if let left @ 1.. = self.rows.len() - end {
            result = result.note(format!("{left} more results are left out; `more` gives them."));
            result.more = Some(more(&format!("{}.{end}", self.id)));
        }
        ToolResult { results: page, ..result }
    }

    fn add_parts(
        &self,
        mut result: ToolResult,
        index: usize,
        first: usize,
        budget: usize,
    ) -> ToolResult {
        let row = &self.rows[index];
        let mut pieces = Vec::new();
        for (name, contents) in [("error", &row.error), ("result", &row.result)] {
            contents.iter().for_each(|contents| split(name, contents, &mut pieces));
        }
        let mut left = budget - cost(&row.without_contents());
        let mut parts: Vec<Value> = Vec::new();
        for (number, piece) in pieces.into_iter().enumerate().skip(first) {
            let Some(after) = left.checked_sub(cost(&piece) + 2) else {
                result.more = Some(more(&format!("{}.{index}.{number}", self.id)));
                break;
            };
            left = after;
            let same_text = parts.last_mut().filter(|last| last["at"] == piece["at"]);
            match (same_text.map(|last| &mut last["value"]), piece["value"].as_str()) {
                (Some(Value::String(text)), Some(rest)) => text.push_str(rest),
                _ => parts.push(piece),
            }
        }
        let row = ResultRow { result: Some(json!({"parts": parts})), ..row.without_contents() };
        ToolResult { results: vec![row], ..result }
    }
}

fn more(cursor: &str) -> NextCall {
    NextCall::new("fleet_more", json!({"cursor": cursor}))
}

/// Splits a value into pieces that each say where they are from. A long text gives several.
fn split(at: &str, value: &Value, pieces: &mut Vec<Value>) {
    let piece = |value: &Value| json!({"at": shorten(at, NOTE_COST), "value": value});
    match value {
        Value::String(text) if !text.is_empty() => {
            let mut rest = text.as_str();
            while !rest.is_empty() {
                let start = start_within(rest, PIECE_COST);
                pieces.push(piece(&start.into()));
                rest = &rest[start.len()..];
            }
        }
        Value::Array(items) if cost(value) > PIECE_COST => {
            for (index, item) in items.iter().enumerate() {
                split(&format!("{at}/{index}"), item, pieces);
            }
        }
        Value::Object(fields) if cost(value) > PIECE_COST => {
            fields.iter().for_each(|(name, field)| split(&format!("{at}/{name}"), field, pieces));
        }
        small => pieces.push(piece(small)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rmcp::model::CallToolResult;

    use super::*;
    use crate::fleet::{FleetReport, ReportEntry, ReportSubject};
    use crate::protocol::Outcome;

    fn whole(outcomes: impl IntoIterator<Item = Outcome<Value>>) -> ToolResult {
        let entry = |(n, outcome)| {
            let subject = ReportSubject { host: format!("gpu{n:04}").parse().unwrap(), task: None };
            Arc::new(ReportEntry { subject, outcome, duration_ms: None })
        };
        let entries = (1..).zip(outcomes).map(entry).collect();
        ToolResult::whole(&FleetReport { job: None, entries })
    }

    fn final_message(text: String) -> Outcome<Value> {
        Outcome::ok(json!({"finalMessage": text}))
    }

    /// The rows of this page and of those that follow, each of which must fit as a model gets it.
    fn read_on(pages: &ResultPages, mut page: ToolResult) -> Vec<ResultRow> {
        let mut rows = Vec::new();
        loop {
            let bytes = json!(CallToolResult::structured(json!(page))).to_string().len();
            assert!(bytes < 38_000, "{bytes}");
            rows.extend(page.results);
            let Some(more) = page.more else { return rows };
            page = pages.later_page(more.arguments["cursor"].as_str().unwrap()).unwrap();
        }
    }

    fn read_parts(pages: &ResultPages, row: &ResultRow) -> Vec<Value> {
        let rows = read_on(pages, pages.later_page(row.cursor.as_ref().unwrap()).unwrap());
        let parts = |row: ResultRow| row.result.unwrap()["parts"].as_array().unwrap().clone();
        rows.into_iter().flat_map(parts).collect()
    }

    #[test]
    fn a_thousand_hosts_come_in_pages_with_the_failures_first() {
        let pages = ResultPages::default();
        let fine = std::iter::repeat_n(final_message("語".repeat(30)), 999);
        let first =
            pages.first_page(whole(fine.chain([Fault::new(FaultCode::TurnFailed, "no").into()])));
        assert_eq!(json!(first.statuses), json!({"failed": "gpu1000", "ok": "gpu[0001-0999]"}));
        let hosts: Vec<_> = read_on(&pages, first).into_iter().map(|row| row.host).collect();
        let expected = [1000].into_iter().chain(1..1000).map(|n| format!("gpu{n:04}"));
        assert_eq!(hosts, expected.collect::<Vec<_>>());
    }

    #[test]
    fn an_object_that_cannot_be_cut_is_read_in_parts() {
        let pages = ResultPages::default();
        let members = (0..5000).map(|n| (n.to_string(), json!(n))).collect();
        let rows = read_on(&pages, pages.first_page(whole([Outcome::ok(members)])));
        let parts = read_parts(&pages, &rows[0]);
        assert_eq!(
            (parts.len(), &parts[4999]),
            (5000, &json!({"at": "result/4999", "value": 4999}))
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(12))]

        #[test]
        fn a_long_answer_is_cut_alone_and_can_be_read_whole(letters in "[xя語🙂\"\\\\\n\u{1}]{1,3}") {
            let pages = ResultPages::default();
            let long = letters.repeat(20_000);
            let answers = [long.clone(), letters.repeat(40)].map(final_message);
            let rows = read_on(&pages, pages.first_page(whole(answers)));
            prop_assert_eq!([rows[0].clipped, rows[1].clipped], [true, false]);
            prop_assert!(cost(&rows) > RESULT_COST * 3 / 4);
            let parts = read_parts(&pages, &rows[0]);
            let text: String = parts.iter().map(|part| part["value"].as_str().unwrap()).collect();
            prop_assert!(text == long);
        }
    }
}
