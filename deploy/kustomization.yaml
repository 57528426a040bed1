# Replicas of treevault on a bucket. docs/deployment.md says how to apply this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml, verify.yaml]

images:
  - name: treevault
    newName: registry.example.com/treevault
    newTag: 0.1.0

configMapGenerator:
  - name: treevault
    literals:
      - TREEVAULT_DATA=s3://BUCKET/treevault
      - AWS_REGION=us-east-1
      # - TREEVAULT_DIRECT=true # If the clients can reach the bucket, bytes bypass the server.
      - TREEVAULT_WORKERS=1 # Each takes up to 1.5 GB, so raise the memory with this.
      - TREEVAULT_SHUTDOWN_SECONDS=60
