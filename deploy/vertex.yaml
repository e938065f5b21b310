# Replace REGISTRY and BUCKET, and then:
#   gcloud ai custom-jobs create --region=us-central1 --display-name=hearsay --config=deploy/vertex.yaml
workerPoolSpecs: # Vertex AI sets TF_CONFIG from these. For one machine, keep only the first.
  - replicaCount: 1 # The chief, which also preprocesses, evaluates and publishes.
    machineSpec: &machine {machineType: n1-highmem-8}
    containerSpec: &container
      imageUri: REGISTRY/hearsay-training:latest
      args: ["--config=gs://BUCKET/shop.yaml", "export.dir=gs://BUCKET/export"]
  - replicaCount: 1
    machineSpec: *machine
    containerSpec: *container
baseOutputDirectory: # The job directory is `model` under this. Keep it the same, so that a second run resumes.
  outputUriPrefix: gs://BUCKET/jobs/shop
scheduling:
  restartJobOnWorkerRestart: true # Workers train synchronously, so they restart together.
  timeout: 43200s
