# `docker compose up` serves a volume. `docker compose --profile cluster up replica` serves a bucket
# from two replicas. docs/deployment.md describes both.

x-server: &server
  build: .
  restart: unless-stopped
  stop_grace_period: 75s # Longer than TREEVAULT_SHUTDOWN_SECONDS, so that running saves finish.
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# The secrets default to nothing, since a required variable would also be required without the
# profile. Each service of the profile refuses to start without its own.
services:
  treevault:
    <<: *server
    ports: ["127.0.0.1:8700:8700"]
    environment:
      TREEVAULT_TOKEN: ${TREEVAULT_TOKEN:-}
      TREEVAULT_READ_TOKEN: ${TREEVAULT_READ_TOKEN:-}
      TREEVAULT_ALLOWED_HOSTS: ${TREEVAULT_ALLOWED_HOSTS:-}
      TREEVAULT_PREFIX: ${TREEVAULT_PREFIX:-}
    volumes: ["data:/data", "/tmp"]

  replica:
    <<: *server
    profiles: [cluster]
    deploy: { replicas: 2 }
    ports: ["127.0.0.1:8701-8702:8700"]
    environment:
      TREEVAULT_TOKEN: ${TREEVAULT_TOKEN:-}
      TREEVAULT_READ_TOKEN: ${TREEVAULT_READ_TOKEN:-}
      TREEVAULT_ALLOWED_HOSTS: ${TREEVAULT_ALLOWED_HOSTS:-}
      TREEVAULT_PREFIX: ${TREEVAULT_PREFIX:-}
      TREEVAULT_DATA: s3://treevault/checkpoints
      TREEVAULT_WORKERS: 2
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_REGION: us-east-1
      AWS_ACCESS_KEY_ID: treevault
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:-}
    volumes: ["/tmp"]
    depends_on:
      s3: { condition: service_healthy }

  s3:
    profiles: [cluster]
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    environment:
      AWS_ACCESS_KEY_ID: treevault
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:-}
    entrypoint: [sh, -c]
    # Without a key SeaweedFS lets everyone in, and only its S3 port asks for one.
    command:
      - >-
        : "$${AWS_SECRET_ACCESS_KEY:?set S3_SECRET_KEY}" &&
        exec weed server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1
        -master.peers=none -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0
        -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    volumes: ["blobs:/data"]
    healthcheck:
      # It also makes the bucket, and has SeaweedFS sync each write to it before it answers.
      test:
        - CMD-SHELL
        - >-
          echo 's3.bucket.list' | weed shell | grep -qw treevault || {
          echo 'fs.configure -locationPrefix=/buckets/ -fsync -apply' | weed shell &&
          echo 's3.bucket.create -name treevault' | weed shell; exit 1; }
      interval: 10s
      retries: 24

volumes:
  data:
  blobs:
