# kubectl apply -f kuberay/job.yaml
#
# A cluster for one run. If the whole cluster is lost, KubeRay starts another, and the run resumes.
# The service account must reach the bucket. This file has not been run on Kubernetes.
#
# The job cannot see which pods KubeRay could add, so it asks for GPUs and gives their memory:
# 22.4 GiB is an L4's or an A10G's.
#
# A pod that is deleted has 10 minutes to finish the step and save a checkpoint, and goes as soon as
# it is idle. Ray would give it 30 s.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raytune-llm-ppo
spec:
  entrypoint: >-
    python jobs/ppo.py jobs/configs/ppo_7b.yaml --output_dir s3://YOUR-BUCKET/saves/ppo
    --save_steps 10 --num_workers 2-6 --resources_per_worker.GPU 1 --device_memory 22.4
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
    headGroupSpec:
      template:
        spec:
          serviceAccountName: raytune-llm
          terminationGracePeriodSeconds: 630
          containers:
            - name: head
              image: YOUR-REGISTRY/raytune-llm
              env: [{name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "600"}]
              resources:
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        template:
          spec:
            serviceAccountName: raytune-llm
            terminationGracePeriodSeconds: 630
            containers:
              - name: worker
                image: YOUR-REGISTRY/raytune-llm
                env: [{name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "600"}]
                resources:
                  limits: {cpu: 32, memory: 128Gi, nvidia.com/gpu: 4}
