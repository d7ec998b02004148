# Three devboxes for Kubernetes, each with a home that outlives its pod. They are reached by
# `kubectl exec`, so they run no sshd and hold no key. docs/kubernetes.md is the guide.

apiVersion: v1
kind: Namespace
metadata:
  name: codex
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: devbox
  namespace: codex
spec:
  replicas: 3
  podManagementPolicy: Parallel
  # An update would otherwise restart pods in the middle of their turns.
  updateStrategy: { type: OnDelete }
  serviceName: devbox
  selector:
    matchLabels: { app: devbox }
  template:
    metadata:
      labels: { app: devbox }
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      # The agent gets no credential for the cluster.
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pod's first process then reaps the runners that have ended.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: devbox
          # What `make docker-image` builds. Push it to your registry, and name it here.
          image: codex-fleet-devbox
          imagePullPolicy: IfNotPresent
          command: [sh, -c, "mkdir -p ~/repo && exec sleep infinity"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: "1", memory: 2Gi }
          volumeMounts:
            - { name: home, mountPath: /home/dev }
  volumeClaimTemplates:
    - metadata:
        name: home
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
