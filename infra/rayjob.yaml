# Set the image and the run file, then:
#   kubectl create secret generic quickmri-aws --from-env-file aws.env
#   kubectl apply -f infra/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: quickmri
spec:
  entrypoint: python -m flows run s3://bucket/study.yaml --require-gpu
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # The head only coordinates.
      template:
        spec:
          containers:
            - name: head
              image: quickmri:0.1.0
              envFrom:
                - secretRef: {name: quickmri-aws}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: quickmri:0.1.0
                envFrom:
                  - secretRef: {name: quickmri-aws}
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
