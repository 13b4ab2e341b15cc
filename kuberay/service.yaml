# kubectl apply -f kuberay/service.yaml
#
# The API, on port 8000 of the service raytune-llm-api-serve-svc, inside Kubernetes only. A
# replica of a 7B model needs a GPU of 24 GB. The service account must reach the bucket. This file
# has not been run on Kubernetes.
#
# Every pod can reach that port, so the API needs a key. First:
#   kubectl create secret generic raytune-llm-api --from-literal=RAYTUNE_LLM_API_KEY=YOUR-KEY
#
# A pod that is deleted has 90 s to finish its open requests. Ray would give it 30 s.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: raytune-llm-api
spec:
  serveConfigV2: |
    applications:
      - name: llm
        import_path: raytune_llm.serving.app:app
        args:
          model_name_or_path: s3://YOUR-BUCKET/saves/ppo
          deployments.policy.num_replicas: 1-4
          deployments.policy.num_gpus: 1
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
    headGroupSpec:
      template:
        spec:
          serviceAccountName: raytune-llm
          terminationGracePeriodSeconds: 120
          containers:
            - name: head
              image: YOUR-REGISTRY/raytune-llm
              env: [{name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "90"}]
              envFrom: [{secretRef: {name: raytune-llm-api}}]
              resources:
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        template:
          spec:
            serviceAccountName: raytune-llm
            terminationGracePeriodSeconds: 120
            containers:
              - name: worker
                image: YOUR-REGISTRY/raytune-llm
                env: [{name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "90"}]
                envFrom: [{secretRef: {name: raytune-llm-api}}]
                resources:
                  limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}
