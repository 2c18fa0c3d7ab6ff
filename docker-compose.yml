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
      - POLYVOTE_PUBLIC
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
    # PyTorch passes tensors between processes through /dev/shm, which is 64 MB by default.
    shm_size: 2gb
    healthcheck:
      disable: true

volumes:
  home:
