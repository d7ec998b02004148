//! `inventory/slurm.toml` on a real Slurm of three nodes, which share a home as a cluster's do.

use testbed::{FinishedCommand, FleetBuilder, InstalledToybox, TestHost, TransportKind};

use super::{project_file, wait_for};
use crate::common::*;

/// Tracking by cgroups is left out, since it would change the machine's own. The spool folders are
/// named through `/proc`, because the path of a socket must be short.
fn start_slurm(host: &TestHost) {
    let slurm = testbed::tool("slurm/usr");
    let libraries = slurm.join(format!("lib/{}-linux-gnu", std::env::consts::ARCH));
    let [slurm, libraries, home] = [&slurm, &libraries, &host.home].map(|path| path.display());
    let config = format!(
        "ClusterName=test\nSlurmctldHost=localhost(127.0.0.1)\nSlurmUser=daemon\nSlurmdUser=daemon
AuthType=auth/none\nCredType=cred/none\nPluginDir={libraries}/slurm-wlm\nMailProg=/bin/true
ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMpiDefault=none
SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\nSlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny\nMessageTimeout=60\nReturnToService=2
StateSaveLocation={home}/slurm\nSlurmctldPidFile={home}/slurm/pid
SlurmdSpoolDir=/proc/self/cwd/slurm/%n\nSlurmdPidFile={home}/slurm/%n.pid
NodeName=node[1-3] NodeAddr=127.0.0.1,127.0.0.1,127.0.0.1 Port=[17001-17003] CPUs=8
PartitionName=main Nodes=ALL Default=YES\nPartitionName=short Nodes=node[2-3]\n"
    );
    // On a machine with cgroups v2, slurmd would otherwise ask systemd for a scope, and exit without one.
    host.write("slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n");
    host.set_env("SLURM_CONF", host.write("slurm/slurm.conf", config));
    host.set_env("LD_LIBRARY_PATH", format!("{libraries}:{libraries}/slurm-wlm"));
    host.sh(&format!(
        "ln -s '{slurm}'/bin/* bin
        '{slurm}'/sbin/slurmctld* -D >slurmctld.log 2>&1 &
        for node in node1 node2 node3; do
            unshare --map-current-user --keep-caps --uts \
                sh -c 'hostname $0 && exec setpriv --inh-caps=-all --ambient-caps=-all \"$@\"' $node \
                '{slurm}'/sbin/slurmd* -D -N $node -d '{slurm}'/sbin/slurmstepd* >$node.log 2>&1 &
        done"
    ));
    wait_for(host, "test \"$(sinfo -h -p main -o '%t %D')\" = 'idle 3'");
}

#[test]
fn a_task_list_runs_through_srun() {
    testbed::in_own_namespaces("", || {
        let fleet = FleetBuilder::new(TransportKind::Local, InstalledToybox::None).start();
        let home = &fleet.controller;
        start_slurm(home);
        let run = |allocation: &str, inventory: &std::path::Path, args: &[&str]| {
            let mut command = home.command("env");
            command.args(allocation.split_whitespace()).arg(testbed::codex_fleet());
            command.args(["--json", "--connect-timeout", "60s", "-i"]).arg(inventory);
            FinishedCommand::of(command.args(args))
        };
        let example = project_file("inventory/slurm.toml");
        run("", &example, &["hosts", "list"]).exits(2).prints("the source \\\"nodes\\\"");

        home.install(InstalledToybox::Builtin);
        let task = |n| {
            format!(
                "{{\"prompt\": \"gate: all\\nrun: echo $SLURMD_NODENAME >task{n}\\noutput:\"}}\n"
            )
        };
        let tasks = home.write("tasks.jsonl", (1..=3).map(task).collect::<String>());
        let args = ["turn", "run", "--tasks", tasks.to_str().unwrap(), "--worktree", "--wait"];
        let done = std::thread::scope(|threads| {
            let job = threads.spawn(|| run("salloc -N3", &example, &args));
            // One slot a node, so three tasks at once are on three nodes.
            fleet.model.wait_at("all", 3);
            fleet.model.release("all");
            job.join().unwrap().ok()
        });
        let mut nodes = each(&done, "/host");
        nodes.sort();
        assert_eq!(nodes, ["node1", "node2", "node3"]);
        assert_eq!(fleet.model.turns().len(), 3);

        // A later allocation of the same nodes reads the results.
        let diff = run("salloc -N3", &example, &["job", "diff", "last"]).ok();
        assert_eq!(diff.statuses(), ["ok"; 3]);
        for entry in diff.results() {
            let patch = entry["result"]["patch"].as_str().unwrap();
            assert!(patch.ends_with(&format!("+{}\n", entry["host"].as_str().unwrap())), "{entry}");
        }

        // `srun --unbuffered` makes stdout a terminal, on which git would start a pager.
        let probe = ["exec", "--", "sh", "-c", "test -t 1 || exit 7"];
        let probed = run("salloc -N1", &example, &probe);
        assert_eq!(result(&probed)["exitCode"], 7, "{probed:?}");

        // The guide's second inventory, for use outside an allocation.
        let guide = std::fs::read_to_string(project_file("docs/slurm.md")).unwrap();
        let block = guide.rsplit("```toml\n").next().unwrap().split("```").next().unwrap();
        let idle = home.write("idle.toml", block);
        wait_for(home, "test \"$(sinfo -h -p main -o '%t %D')\" = 'idle 3'");
        let names = run("", &idle, &["exec", "--", "printenv", "SLURMD_NODENAME"]).ok();
        assert_eq!(each(&names, "/result/stdout"), ["node1\n", "node2\n", "node3\n"]);
    });
}
