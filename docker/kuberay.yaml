# A Ray cluster for jori, for KubeRay 1.7. docs/docker.md shows how to make the Secret `jori` and start a run.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: jori
  annotations:
    ray.io/overwrite-container-cmd: "true"
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
    secretName: jori
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0", node-manager-port: "6380"}
    template:
      spec:
        automountServiceAccountToken: false
        containers:
          - &node
            name: ray
            # Runs start here, and one that trains imports torch.
            image: jori-gpu:0.1.0
            # KubeRay's flags, without Ray's API server, which asks the cloud metadata address where it runs.
            command: [bash, -c]
            args: ['ulimit -n 65536; eval "exec python -m jori.infra.node ${KUBERAY_GEN_RAY_START_CMD#ray start}"']
            env:
              - {name: AWS_ACCESS_KEY_ID, valueFrom: {secretKeyRef: {name: jori, key: aws_access_key_id}}}
              - {name: AWS_SECRET_ACCESS_KEY, valueFrom: {secretKeyRef: {name: jori, key: aws_secret_access_key}}}
              - {name: AWS_DEFAULT_REGION, value: us-east-1}
              # On the head KubeRay would name loopback, by which jori knows a cluster on one machine.
              - {name: RAY_ADDRESS, value: "jori-head-svc:6379"}
            # KubeRay's own probes ask an HTTP agent that only ray[default] has.
            readinessProbe: {tcpSocket: {port: 6380}}
            livenessProbe: {tcpSocket: {port: 6380}, initialDelaySeconds: 60, failureThreshold: 6}
            securityContext:
              runAsNonRoot: true
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
              seccompProfile: {type: RuntimeDefault}
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 100
      rayStartParams: {node-manager-port: "6380"}
      template:
        spec:
          automountServiceAccountToken: false
          containers:
            - <<: *node
              image: jori-cpu:0.1.0
              resources:
                limits: {cpu: "8", memory: 32Gi}
    - groupName: gpu
      replicas: 1
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {node-manager-port: "6380"}
      template:
        spec:
          automountServiceAccountToken: false
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - <<: *node
              resources:
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
