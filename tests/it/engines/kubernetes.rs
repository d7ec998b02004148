//! `docker/devboxes.yaml` and `inventory/kubernetes.toml` against a real API server and the real
//! controller of StatefulSets. There is no kubelet, which would change the machine, so no pod runs.

use testbed::{FinishedCommand, HostSet, TestHost};

use super::{project_file, wait_for};
use crate::common::*;

const KUBECONFIG: &str = "
clusters: [{name: test, cluster: {server: 'https://127.0.0.1:6443', certificate-authority: ../certs/apiserver.crt}}]
users: [{name: test, user: {token: test}}]
contexts: [{name: test, context: {cluster: test, user: test}}]
current-context: test
";

fn start_control_plane(host: &TestHost) {
    host.write(".kube/config", KUBECONFIG);
    host.write("tokens.csv", "test,test,1,system:masters\n");
    let programs = testbed::tool("kubernetes-server/bin");
    host.sh(&format!(
        "for name in etcd kubectl kube-apiserver kube-controller-manager; do ln -s '{}'/$name bin; done
        ssh-keygen -q -t ecdsa -m PEM -N '' -f key
        etcd --unsafe-no-fsync >etcd.log 2>&1 &
        kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --token-auth-file=tokens.csv \
            --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
            --service-account-key-file=key --service-account-signing-key-file=key \
            --service-account-issuer=test --service-cluster-ip-range=10.0.0.0/24 >api.log 2>&1 &",
        programs.display()
    ));
    wait_for(host, "grep -q 'Serving securely' api.log && kubectl get --raw /readyz");
    host.sh(
        "kube-controller-manager --kubeconfig=.kube/config --leader-elect=false --secure-port=0 \
        --controllers=statefulset-controller,serviceaccount-controller >controllers.log 2>&1 &",
    );
}

#[test]
fn the_running_pods_of_the_stateful_set_are_hosts() {
    testbed::in_own_namespaces("", || {
        let hosts = HostSet::new(1);
        let laptop = &hosts[0];
        let run = |args: &[&str]| {
            let mut command = laptop.command(testbed::codex_fleet());
            command
                .args(["--json", "--connect-timeout", "60s", "-i"])
                .arg(project_file("inventory/kubernetes.toml"));
            FinishedCommand::of(command.args(args))
        };
        start_control_plane(laptop);
        // The manifest's namespace enforces the restricted standard, so its pods must meet that.
        let manifest = project_file("docker/devboxes.yaml");
        laptop.sh(&format!("kubectl apply --warnings-as-errors -f '{}'", manifest.display()));
        wait_for(
            laptop,
            "kubectl -n codex get pod/devbox-0 pod/devbox-1 pod/devbox-2 pvc/home-devbox-2",
        );
        run(&["hosts", "list"]).exits(2).warns("devbox-[0-2]: left out, as its phase is Pending");

        laptop.sh(r#"for pod in devbox-0 devbox-2; do
            kubectl -n codex patch pod $pod --subresource=status -p '{"status": {"phase": "Running"}}'
        done"#);
        let listed = run(&["-H", "pods", "hosts", "list"]).ok().warns("devbox-1: left out");
        assert_eq!(each(&listed, "/host"), ["devbox-0", "devbox-2"]);

        // `kubectl exec` gets as far as the API server, which has no node to pass it to.
        let reached = run(&["-H", "devbox-2", "exec", "--", "true"]);
        assert_eq!(reached.statuses(), ["unreachable"]);
        reached.prints("pod devbox-2 does not have a host assigned");

        laptop.write(".kube/config", KUBECONFIG.replace("token: test", "token: expired"));
        run(&["hosts", "list"]).exits(2).prints("kubectl failed").prints("logged in");
    });
}
