# docker compose -f docker/compose.yaml up; add -f docker/compose.gpu.yaml for NVIDIA GPUs.
name: greenroom

services:
  greenroom:
    image: greenroom
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: [TORCH_INDEX_URL]
    command:
      - serve
      - ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      - --host=0.0.0.0
      - --allowed-hosts=["greenroom"] # without a key, a page on another site must not reach the published port
      - --data-parallel-size=${RANKS:-1}
      - --shutdown-timeout=30
    stop_grace_period: 45s # --shutdown-timeout, and 15 s to exit
    environment: [GREENROOM_API_KEY, GREENROOM_ADMIN_KEY, HF_TOKEN] # passed on if set; a blank key stops the start
    ports: ["127.0.0.1:8000:8000"] # set a key before opening this wider
    volumes: [cache:/cache]
    cap_add: [SYS_NICE] # or Docker refuses the calls that pin memory to a NUMA node
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      timeout: 5s
      start_period: 1h

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: [./prometheus.yaml:/etc/prometheus/prometheus.yml:ro, metrics:/prometheus]
    restart: unless-stopped

volumes:
  cache:
  metrics:
