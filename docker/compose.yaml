# docs/docker.md is the manual. `make docker/.env` writes the secrets.
name: jori

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile
  target: cpu

x-store: &store
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?run make docker/.env}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run make docker/.env}

x-store-client: &store-client
  <<: *store
  AWS_ENDPOINT_URL: http://seaweedfs:8333
  AWS_DEFAULT_REGION: us-east-1

x-node-environment: &node-environment
  <<: *store-client
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run make docker/.env}
  HF_TOKEN:

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 6
  start_period: 2m

x-node: &node
  build:
    <<: *build
    target: ${JORI_IMAGE:-cpu}
  environment: *node-environment
  init: true
  restart: unless-stopped
  shm_size: 2gb # more than the object store, or Ray keeps that on disk
  ulimits: {nofile: 65536}
  cap_drop: [ALL]
  healthcheck:
    <<: *health
    test: [CMD, bash, -c, ": </dev/tcp/$$HOSTNAME/6380"]

services:
  postgres:
    image: postgres:15.18-bookworm
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make docker/.env}
    volumes: [postgres:/var/lib/postgresql/data]
    restart: unless-stopped
    shm_size: 256mb
    healthcheck:
      <<: *health
      # Over TCP, since the server that sets the database up listens on the socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=postgres]

  prefect:
    build: *build
    command: prefect server start --host=0.0.0.0 --port=4200
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://postgres:${POSTGRES_PASSWORD:?run make docker/.env}@postgres:5432/postgres
      PREFECT_SERVER_API_AUTH_STRING: jori:${PREFECT_PASSWORD:?run make docker/.env}
      PREFECT_SERVER_UI_API_URL: /api # under whatever name or tunnel the browser came by
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_REGISTER_BLOCKS_ON_START: "false"
    ports: [127.0.0.1:4200:4200]
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:4200/api/ready')"]

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    # The master, the filer and the volume server ask for no key, so they stay on the container's loopback.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0
      -volume.max=0 -master.volumeSizeLimitMB=256 -master.electionTimeout=1s -master.telemetry=false
    environment: *store
    ports: [127.0.0.1:8333:8333]
    volumes: [seaweedfs:/data]
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      <<: *health
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8333/healthz"]

  bucket:
    build: *build
    command: python /etc/jori/make_bucket.py
    environment: *store-client
    volumes: [./make_bucket.py:/etc/jori/make_bucket.py:ro]
    cap_drop: [ALL]
    depends_on:
      seaweedfs: {condition: service_healthy}

  ray-head:
    <<: *node
    command: >-
      python -m jori.infra.node --head --port=6379 --num-cpus=0
      --node-manager-port=6380 --object-store-memory=1000000000

  ray-worker:
    <<: *node
    command: >-
      python -m jori.infra.node --address=ray-head:6379 --num-cpus=${WORKER_CPUS:-2}
      --node-manager-port=6380 --object-store-memory=1000000000
    depends_on:
      ray-head: {condition: service_healthy}

  serve:
    <<: *node
    # A Ray driver needs a node beside it. This one takes no tasks, and its end restarts the container.
    command:
      - bash
      - -c
      - >-
        (python -m jori.infra.node --address=ray-head:6379 --num-cpus=0
        --node-manager-port=6380 --object-store-memory=1000000000; kill $$$$) &
        until (: </dev/tcp/$$HOSTNAME/6380) 2>/dev/null; do sleep 1; done;
        exec jori serve --config=/etc/jori/serve.yaml
        --host=0.0.0.0 --report-port=4201 --report-url=http://127.0.0.1:4201
    environment:
      <<: *node-environment
      RAY_ADDRESS: ray-head:6379
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: jori:${PREFECT_PASSWORD:?run make docker/.env}
      VLLM_API_KEY: ${VLLM_API_KEY:?run make docker/.env}
    ports: [127.0.0.1:4201:4201]
    volumes: [./serve.yaml:/etc/jori/serve.yaml:ro, serve-cache:/home/jori/.cache]
    stop_grace_period: 30s
    depends_on:
      prefect: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
      ray-head: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/4201"]

  gpu-worker:
    <<: *node
    profiles: [gpu]
    build:
      <<: *build
      target: gpu
    command: >-
      python -m jori.infra.node --address=ray-head:6379 --num-cpus=${WORKER_CPUS:-2}
      --node-manager-port=6380 --object-store-memory=1000000000
    shm_size: 16gb # NCCL's buffers too
    volumes: [gpu-worker-cache:/home/jori/.cache]
    depends_on:
      ray-head: {condition: service_healthy}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${TRAINING_GPU:-0}"], capabilities: [gpu]}]

  vllm:
    profiles: [gpu]
    image: vllm/vllm-openai:v0.36.0
    entrypoint: [vllm, serve]
    command: ${VLLM_MODEL:-Qwen/Qwen3-VL-8B-Instruct} --host=0.0.0.0 --port=8000 --max-model-len=auto
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:?run make docker/.env}
      VLLM_NO_USAGE_STATS: "1"
      DO_NOT_TRACK: "1"
      HF_TOKEN:
    volumes: [vllm-cache:/root/.cache]
    restart: unless-stopped
    shm_size: 16gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${VLLM_GPU:-1}"], capabilities: [gpu]}]
    healthcheck:
      <<: *health
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 1h # the first start downloads the weights

volumes:
  postgres:
  seaweedfs:
  serve-cache:
  gpu-worker-cache:
  vllm-cache:
