# docker compose -f docker-compose.yml -f docker-compose.cpu.yml up
#
# An override is merged into the main file, so only `!reset` removes the GPU reservation.
services:
  server:
    image: polyvote:cpu
    build:
      target: cpu
    command: [serve, --device, cpu]
    deploy: !reset null

  train:
    image: polyvote:cpu-train
    build:
      target: cpu-train
    deploy: !reset null
