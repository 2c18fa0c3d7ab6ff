# Serves on an NVIDIA GPU (driver 580 or newer). Without one, add docker-compose.cpu.yml.
name: polyvote

x-common: &common
  # The images are published nowhere: never pull a stranger's under the same name.
  pull_policy: build
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]

services:
  server:
    <<: *common
    image: polyvote:gpu
    build:
      context: .
      target: gpu
    command: [serve, --device, cuda]
    ports:
      - "127.0.0.1:${POLYVOTE_PORT:-8000}:8000"
    volumes:
      - home:/var/lib/polyvote
    # Each is passed on only if it is set, in the shell or in .env.
    environment:
      - POLYVOTE_ADMIN_TOKEN
      - POLYVOTE_API_KEY
      - POLYVOTE_FEEDBACK_TOKEN
      - POLYVOTE_PUBLIC
      - POLYVOTE_CORS_ORIGIN
      - POLYVOTE_ROOT_PATH
      - POLYVOTE_ENSEMBLE
      - POLYVOTE_ENGINE
      - POLYVOTE_PRECISION
      - POLYVOTE_CORES
      - POLYVOTE_MAX_BATCH
      - POLYVOTE_MAX_BODY_MB
      - POLYVOTE_MAX_FILES
      - POLYVOTE_MAX_MODEL_MB
      - POLYVOTE_MAX_PIXELS
      - POLYVOTE_MAX_QUEUE
      - POLYVOTE_MAX_UPLOADS_MB
      - POLYVOTE_MAX_WAIT_S
      - POLYVOTE_MEMORY_BUDGET_MB
      - POLYVOTE_TIMEOUT_S
      - POLYVOTE_REVIEW_QUEUE
      - POLYVOTE_MAX_FEEDBACK_MB
      - POLYVOTE_SHADOW_SHARE
      - POLYVOTE_DATABASE_URL
      - POLYVOTE_STORE_URL
      - POLYVOTE_SHARE_PROBES
      - AWS_ACCESS_KEY_ID
      - AWS_SECRET_ACCESS_KEY
      - AWS_SESSION_TOKEN
      - AWS_DEFAULT_REGION
      - AWS_ENDPOINT_URL
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client, os;
          c = http.client.HTTPConnection('127.0.0.1', int(os.environ['POLYVOTE_PORT']));
          c.request('GET', '/ready');
          raise SystemExit(c.getresponse().status != 200)
      interval: 10s
      timeout: 5s
      start_period: 5m
    # Longer than a request's default deadline, so that every accepted request is answered.
    stop_grace_period: 310s
    restart: unless-stopped
    logging:
      driver: local # rotates, which the default does not

  train:
    <<: *common
    profiles: [train]
    image: polyvote:gpu-train
    build:
      context: .
      target: gpu-train
    entrypoint: [polyvote, train]
    command: [/data, --name, default]
    volumes:
      - home:/var/lib/polyvote
      - type: bind
        source: ${POLYVOTE_DATA:-./data}
        target: /data
        read_only: true
        bind:
          create_host_path: false # a mistyped path is an error, not a new empty folder
    environment:
      - HF_ENDPOINT
      - HF_HUB_OFFLINE
      - HF_TOKEN
      - POLYVOTE_DATABASE_URL
      - POLYVOTE_STORE_URL
      - POLYVOTE_SHARE_PROBES
      - AWS_ACCESS_KEY_ID
      - AWS_SECRET_ACCESS_KEY
      - AWS_SESSION_TOKEN
      - AWS_DEFAULT_REGION
      - AWS_ENDPOINT_URL
    # PyTorch passes tensors between processes through /dev/shm, which is 64 MB by default.
    shm_size: 2gb
    healthcheck:
      disable: true

  # The `shared` profile is a registry for several machines: see docs/guides/cluster.md.
  postgres:
    profiles: [shared]
    image: postgres:17
    ports:
      - "127.0.0.1:5432:5432"
    environment:
      - POSTGRES_USER=polyvote
      - POSTGRES_PASSWORD # the image refuses to start without it
    volumes:
      - database:/var/lib/postgresql/data
    restart: unless-stopped

  s3:
    profiles: [shared]
    image: chrislusf/seaweedfs:4.18
    # Without keys it would let anyone in. Its inner services ask for none, and stay on loopback.
    entrypoint:
      - sh
      - -c
      - >-
        : "$${AWS_ACCESS_KEY_ID:?}" "$${AWS_SECRET_ACCESS_KEY:?}";
        exec weed server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
        -master.volumeSizeLimitMB=1024 -volume.max=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    ports:
      - "127.0.0.1:8333:8333"
    environment:
      - AWS_ACCESS_KEY_ID
      - AWS_SECRET_ACCESS_KEY
    volumes:
      - store:/data
    restart: unless-stopped

volumes:
  home:
  database:
  store:
