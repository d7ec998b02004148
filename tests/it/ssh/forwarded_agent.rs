//! Tests the forwarded agent of a turn that outlives the connection which started it.

use testbed::{FleetBuilder, InstalledToybox, TransportKind};

use super::*;

#[tokio::test]
async fn a_runner_uses_the_agent_of_the_command_that_follows_it() {
    let fleet = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin).relays().start();
    let leaving = "SSH agent";
    let start =
        |prompt: &str| fleet.run(["turn", "run", prompt, "--sandbox", "danger-full-access"]);
    assert!(
        !start("gate: none\nsay: hi").ok().warns("safe to disconnect").stderr.contains(leaving)
    );
    fleet.model.release("none");
    fleet.run(["job", "wait", "last"]).ok();

    let agent = TestAgent::holding(std::slice::from_ref(&fleet.sshd().client_key)).await;
    prepend(&fleet, &format!("ForwardAgent yes\nIdentityAgent {}", agent.socket.display()));
    // Each step waits until the agent answers, which it can only through a new connection.
    let step = "run: until ssh-add -l; do sleep 0.1; done; echo $SSH_AUTH_SOCK";
    start(&format!("gate: left\n{step}\nrun: touch used\ngate: cut\n{step}\noutput:"))
        .ok()
        .warns(leaving);
    fleet.model.release("left");
    let mut waiting = fleet.spawn(["job", "wait", "last"]);
    let used = fleet.host("host1").workspace().join("used");
    testbed::eventually("the turn has used the agent", || used.exists());

    let link = fleet.link("host1");
    let connections = link.connections();
    link.cut();
    testbed::eventually("the controller has noticed", || link.connections() > connections);
    fleet.model.release("cut");
    link.restore();
    let answer = waiting.finish().ok().prints("(ED25519)").stdout;

    let socket = answer.lines().find(|line| line.starts_with("/tmp/")).expect(&answer);
    fleet.wait_until_idle();
    assert!(Path::new(socket).symlink_metadata().is_err());
}

#[tokio::test]
async fn a_connect_command_that_forwards_the_agent_gets_the_disconnect_warning() {
    let fleet = FleetBuilder::new(TransportKind::Ssh, InstalledToybox::Builtin).start();
    let agent = TestAgent::holding(std::slice::from_ref(&fleet.sshd().client_key)).await;
    prepend(&fleet, &format!("IdentityAgent {}", agent.socket.display()));
    let config = &fleet.sshd().ssh_config;
    let workspace = fleet.host("host1").workspace();
    for (flag, advice) in [("-a", "safe to disconnect"), ("-A", "SSH agent")] {
        let connect = format!("['ssh', '{flag}', '-F', {config:?}, 'host1']");
        let inventory = format!("[hosts.box]\nconnect = {connect}\ncwd = {workspace:?}");
        std::fs::write(&fleet.inventory, inventory).unwrap();
        fleet.run(["turn", "run", "say: hi"]).ok().warns(advice);
        fleet.wait_until_idle();
    }
}
