//! Checks that a shared run of `ssh -G` gives each host what its own run would have given.

use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;

use super::*;

fn resolver() -> ConfigResolver {
    ConfigResolver::new(Arc::new(ControllerEnv::from([("HOME".into(), "/nonexistent".into())])))
}

fn target(destination: &str, config: &Path) -> SshTarget {
    SshTarget { config: SshConfigSource::Path(config.into()), ..destination.parse().unwrap() }
}

fn line() -> impl Strategy<Value = String> {
    prop_oneof![
        6 => r"Host( !?[ab*?]{1,2}){1,2}",
        3 => r"HostName[ =](%h\.Example|b|10\.0\.0\.[12]|127\.1|0x7f000001|0:0::1|\x22ab\x22 # c)",
        3 => r"Port (22|2222|022|ssh)|User (ann|bob|CORP\\ann)",
        3 => r"IdentityFile (~/%h|k)|HostKeyAlias Pet|UserKnownHostsFile (/k|/%h|/%r)|ProxyCommand nc %h",
        2 => r"ControlPath (none|~/%C|/%r@%h:%p|/%n-%k)|ProxyJump (j|j,ann@k:2)",
        1 => r"Match (all|final all|final all|host b|user ann)",
    ]
}

proptest! {
    #![proptest_config(crate::seeded(32))]

    #[test]
    fn sharing_never_changes_a_hosts_options(
        [before, included, after] in prop::array::uniform3(prop::collection::vec(line(), 0..5)),
        destinations in prop::collection::vec("(ann@)?[abB]{1,2}(:2)?", 6),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().join("config");
        let part = folder.path().join("part");
        std::fs::write(&part, included.join("\n")).unwrap();
        std::fs::write(&top, [before, vec![format!("Include {part:?}")], after].concat().join("\n")).unwrap();
        let resolver = resolver();
        let timer = ConnectTimer::new(Duration::ZERO);
        let ssh = SshProgram::find(&resolver.env).unwrap().unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        for destination in destinations {
            let target = target(&destination, &top);
            let ours = runtime.block_on(resolver.resolved(&target, HopRole::Target, &timer)).unwrap();
            let theirs = runtime.block_on(ssh.ask(&target, HopRole::Target, &target.config, &resolver.env)).unwrap().0;
            let [ours, theirs] = [ours, theirs].map(|resolved| HopOptions::new(&target, HopRole::Target, &resolved, None, &resolver.env));
            prop_assert_eq!(ours, theirs, "{}", destination);
        }
    }
}

#[tokio::test]
async fn hosts_that_differ_only_in_address_port_and_user_share_one_run() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let blocks = (1..=50).map(|number| {
        format!("Host box{number}\nHostName 10.0.0.{number}\nPort 22{number}\nUser u{number}\n")
    });
    std::fs::write(
        &file,
        blocks.collect::<String>() + "Match final all\nIdentityFile ~/%h\nControlPath ~/%C",
    )
    .unwrap();
    let resolver = resolver();
    let timer = ConnectTimer::new(Duration::ZERO);
    for n in 1..=50 {
        let options =
            resolver.resolve(&target(&format!("box{n}"), file.path()), &timer).await.unwrap();
        assert_eq!(options.to_string(), format!("u{n}@10.0.0.{n}:22{n}"));
    }
    let config = resolver.configs.iter().next().unwrap().clone();
    let shared: Vec<_> = config.resolved.iter().map(|cell| cell.get().unwrap().is_some()).collect();
    assert_eq!(shared, [true]);
}

#[tokio::test]
async fn batch_mode_does_not_slow_the_keepalives() {
    for (lines, seconds) in [
        ("BatchMode yes", 15),
        ("BatchMode yes\nServerAliveInterval 40", 40),
        ("ServerAliveInterval 300", 300),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, lines).unwrap();
        let target = target("box", file.path());
        let timer = ConnectTimer::new(Duration::ZERO);
        let options = resolver().resolve(&target, &timer).await.unwrap();
        assert_eq!(options.alive_interval.as_secs(), seconds, "{lines}");
    }
}
