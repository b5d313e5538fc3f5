# A Shardpoint run under KubeRay 1.6 or newer. Untested: no Kubernetes cluster has run this file.
# Build the image from deploy/Dockerfile. The secret holds AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardpoint-lm
spec:
  entrypoint: >-
    shardpoint run /app/configs/lm-s3.yaml --exit-zero-on-stop
    --set workers.count.min=2 --set workers.count.max=4 --set workers.gpus=1
  backoffLimit: 10   # after any exit but 0, a new cluster resumes from the bucket
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "600"
      S3_BUCKET: your-bucket   # the config reads these two
      S3_ENDPOINT: https://s3.us-east-1.amazonaws.com
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true   # it adds the pods that the run asks for, and replaces lost ones
    autoscalerOptions: {version: v2}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: your-registry/your-project:latest
              envFrom:
                - secretRef: {name: checkpoint-store}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            terminationGracePeriodSeconds: 130
            containers:
              - name: worker
                image: your-registry/your-project:latest
                env:   # how long a pod that is told to go keeps Ray alive, for the run to move. Ray's own is 30 s
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "120"}
                envFrom:
                  - secretRef: {name: checkpoint-store}
                resources:
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: 1}
                volumeMounts:
                  - {name: snapshots, mountPath: /dev/shm}
            volumes:
              - name: snapshots
                emptyDir: {medium: Memory, sizeLimit: 24Gi}
