//! Turns on a host whose account has reached its limit.

use serde_json::json;
use testbed::{FleetBuilder, InstalledToybox, TestFleet};

use crate::common::*;

/// 2038-01-01 00:00 UTC.
const RESET: u64 = 2_145_916_800;

testbed::matrix!(codex:
    a_sub_agent_that_reaches_the_limit_fails_the_turn,
    a_limit_that_is_known_to_be_used_up_fails_before_the_prompt,
);

fn a_sub_agent_that_reaches_the_limit_fails_the_turn(setup: FleetBuilder) {
    let fleet = setup.start();
    let run = turn(&fleet, &format!("spawn: fail: plan={RESET}\nsay: delegated"), &[]).exits(1);
    assert_eq!(codes(&run), ["rate_limited"]);
    assert_eq!(answers(&run), ["delegated"]);
    assert_eq!(result(&run)["usageLimit"], json!({"resetsAt": "2038-01-01T00:00:00Z"}));
}

fn a_limit_that_is_known_to_be_used_up_fails_before_the_prompt(setup: FleetBuilder) {
    let fleet = setup.start();
    fleet.model.log_in(&fleet.hosts[0], 86_400);
    fleet.model.set_limit(100, RESET);
    let run = turn(&fleet, "hi", &[]).exits(1).prints("resets at 2038-01-01 00:00 UTC");
    assert_eq!(codes(&run), ["rate_limited"]);
    assert_eq!(result(&run)["unsent"], true);
    assert_eq!(fleet.model.turns(), []);

    fleet.model.set_limit(99, RESET);
    turn(&fleet, "hi", &[]).ok();
}

#[test]
fn a_reset_time_in_the_body_alone_is_read_in_the_time_zone_of_the_host() {
    let fleet = TestFleet::start(2, InstalledToybox::None);
    fleet.configure("[hosts.host2]\nenv = { TZ = 'XST+7:30' }");
    let run = turn(&fleet, &format!("fail: plan-in-body={RESET}"), &[]).exits(1);
    assert_eq!(each(&run, "/result/usageLimit/resetsAt"), ["2038-01-01T00:01:00Z"; 2]);
}
