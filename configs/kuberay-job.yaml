# A sweep on a cluster that lives as long as it does: kubectl apply -f configs/kuberay-job.yaml
#
# It needs the KubeRay operator, 1.5.1 or later, and an image with gearsweep and ray[default]:
#   docker build --tag registry.example.com/gearsweep:latest .
#   docker push registry.example.com/gearsweep:latest
#   kubectl create configmap gearsweep-config --from-file=sweep.toml
#   kubectl create secret generic gearsweep-store \
#       --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: gearsweep
spec:
  entrypoint: gearsweep run s3://models/zoo --out s3://models/sweep --config /config/sweep.toml
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0" # The image's: RAY_VERSION in the Dockerfile.
    enableInTreeAutoscaling: true # Without it, `replicas` is all that there ever is.
    autoscalerOptions:
      idleTimeoutSeconds: 120
    authOptions:
      mode: token # KubeRay makes one, and gives it to every pod and to the submitter.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # The head keeps its cores for the driver.
      template:
        spec:
          containers:
            - name: head
              image: registry.example.com/gearsweep:latest
              envFrom:
                - secretRef: { name: gearsweep-store }
              resources:
                limits: { cpu: "2", memory: 8Gi }
              volumeMounts:
                - { name: config, mountPath: /config }
          volumes:
            - name: config
              configMap: { name: gearsweep-config }
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        minReplicas: 1
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: registry.example.com/gearsweep:latest
                envFrom:
                  - secretRef: { name: gearsweep-store }
                resources:
                  # Each core downloads one model and stages its gears under /tmp.
                  limits: { cpu: "8", memory: 32Gi, ephemeral-storage: 100Gi }
