# Both services:              OPENROUTER_API_KEY=... docker compose up --build --wait
# The sandbox service alone:  docker compose up --build --wait sandbox-only
# docs/operate/deploy.md has the rest.

x-proxy: &proxy
  HTTPS_PROXY:
  HTTP_PROXY:
  NO_PROXY:
  https_proxy:
  http_proxy:
  no_proxy:

x-build: &build
  context: .
  network: ${WORKCELL_BUILD_NETWORK:-default}
  args:
    <<: *proxy
    BASE_IMAGE: ${WORKCELL_BASE_IMAGE:-debian:bookworm-slim}
    EXTRA_CA: ${WORKCELL_BUILD_CA:-}

x-service: &service
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-health: &health
  # Asks gRPC's own health service, on the port that PORT names.
  test:
    - CMD
    - python
    - -c
    - >-
      import grpc, os; from grpc_health.v1 import health_pb2 as pb, health_pb2_grpc as rpc;
      direct = [("grpc.enable_http_proxy", 0)];
      stub = rpc.HealthStub(grpc.insecure_channel("127.0.0.1:" + os.environ["PORT"], direct));
      assert stub.Check(pb.HealthCheckRequest(), timeout=5).status == pb.HealthCheckResponse.SERVING
  interval: 5s
  timeout: 15s
  start_period: 30m # a first start builds the sandbox image

x-authority: &authority
  type: bind
  source: ${WORKCELL_SANDBOX_CA:-/dev/null}
  target: /etc/workcell/ca.pem
  read_only: true

x-sandbox: &sandbox
  <<: *service
  build: { <<: *build, target: sandbox }
  command: [--listen, "0.0.0.0:50052", --plaintext]
  cap_add: [SETUID, SETGID] # to leave root at start
  healthcheck: *health
  environment: &sandbox-environment
    <<: *proxy
    PORT: 50052
    WORKCELL_TOKEN:
    WORKCELL_BASE_IMAGE:
    WORKCELL_SANDBOX_IMAGE:
    WORKCELL_TOOLBOX_IMAGE:
    WORKCELL_RUNTIME:
    WORKCELL_CONDA_CHANNEL:
    WORKCELL_SANDBOX_CA: ${WORKCELL_SANDBOX_CA:+/etc/workcell/ca.pem}
    WORKCELL_EGRESS_HOSTS:
    WORKCELL_EGRESS_DIRECT:
    WORKCELL_EGRESS_BYTES_PER_SECOND:
    WORKCELL_EGRESS_PRIVATE_ADDRESSES:
    WORKCELL_EGRESS_OWN_ADDRESSES:
    WORKCELL_EGRESS_ASK_ENGINE: ${WORKCELL_EGRESS_ASK_ENGINE:-true}
    WORKCELL_PREVIEW_ADDRESS: 0.0.0.0:50053
    WORKCELL_PREVIEW_URL: ${WORKCELL_PREVIEW_URL:-http://*.localhost:${WORKCELL_PREVIEW_PORT:-50053}}
    WORKCELL_PREVIEW_SHARED_SITE:
    WORKCELL_MAX_PREVIEW_SECONDS:
    WORKCELL_HTTP_PUBLIC_URL: # which previews must stay apart from
    WORKCELL_TENANT_LIMITS:
    OTEL_EXPORTER_OTLP_ENDPOINT:
    WORKCELL_LOG_LEVEL:

services:
  agent:
    <<: *service
    build: { <<: *build, target: agent }
    command: [--listen, "0.0.0.0:50051", --sandbox, "sandbox:50052", --http, "0.0.0.0:8080", --plaintext]
    ports:
      - "127.0.0.1:${WORKCELL_PORT:-50051}:50051"
      - "127.0.0.1:${WORKCELL_HTTP_PORT:-8080}:8080"
    volumes: ["data:/data"]
    healthcheck: { <<: *health, start_period: 1m }
    depends_on:
      sandbox: { condition: service_healthy }
    environment:
      <<: *proxy
      PORT: 50051
      OPENROUTER_API_KEY:
      WORKCELL_MODEL_BASE_URL:
      WORKCELL_MODEL_API_KEY:
      WORKCELL_MODEL_DIALECT:
      WORKCELL_MODEL_REASONING_EFFORT:
      WORKCELL_MODEL_REQUESTS_PER_MINUTE:
      WORKCELL_MODEL_MAX_CONCURRENCY:
      WORKCELL_PRIMARY_MODEL:
      WORKCELL_FALLBACK_MODEL:
      WORKCELL_FALLBACK_BASE_URL:
      WORKCELL_FALLBACK_API_KEY:
      WORKCELL_FALLBACK_DIALECT:
      WORKCELL_FALLBACK_REASONING_EFFORT:
      WORKCELL_FALLBACK_REQUESTS_PER_MINUTE:
      WORKCELL_FALLBACK_MAX_CONCURRENCY:
      WORKCELL_MODEL_MAX_TOKENS:
      WORKCELL_MODEL_WINDOWS:
      WORKCELL_MODEL_PRICES:
      WORKCELL_MODEL_STALL_SECONDS:
      WORKCELL_MODEL_QUIET_SECONDS:
      WORKCELL_MODEL_FIRST_EVENT_SECONDS:
      WORKCELL_MODEL_CALL_SECONDS:
      WORKCELL_MODEL_RETRY_SECONDS:
      WORKCELL_MODEL_BREAKER_FAILURES:
      WORKCELL_MODEL_BREAKER_OPEN_SECONDS:
      WORKCELL_MODEL_BREAKER_TRIAL_SECONDS:
      WORKCELL_MODEL_CACHE_SECONDS:
      WORKCELL_MODEL_CACHE_ENTRIES:
      WORKCELL_SEARXNG_URL:
      WORKCELL_SEARCH_MODEL:
      WORKCELL_EMBEDDING_MODEL:
      WORKCELL_EMBEDDING_BASE_URL:
      WORKCELL_EMBEDDING_API_KEY:
      WORKCELL_EMBEDDING_MIN_SIMILARITY:
      WORKCELL_TENANT_LIMITS:
      WORKCELL_WEBHOOK_URL:
      WORKCELL_WEBHOOK_SECRET:
      WORKCELL_WEBHOOK_EVENTS:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      WORKCELL_HTTP_ORIGINS:
      WORKCELL_HTTP_PUBLIC_URL:
      WORKCELL_TOKEN:
      WORKCELL_LOG_LEVEL:

  sandbox:
    <<: *sandbox
    ports: ["127.0.0.1:${WORKCELL_PREVIEW_PORT:-50053}:50053"]
    volumes:
      - data:/data
      - *authority
      - ${WORKCELL_DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock

  sandbox-only:
    <<: *sandbox
    profiles: [sandbox-only]
    ports:
      - "127.0.0.1:${WORKCELL_SANDBOX_PORT:-50052}:50052"
      - "127.0.0.1:${WORKCELL_SANDBOX_PREVIEW_PORT:-50054}:50053"
    environment:
      <<: *sandbox-environment
      WORKCELL_PREVIEW_URL: ${WORKCELL_PREVIEW_URL:-http://*.localhost:${WORKCELL_SANDBOX_PREVIEW_PORT:-50054}}
    volumes:
      - sandbox-only-data:/data
      - *authority
      - ${WORKCELL_DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock

volumes:
  data:
  sandbox-only-data:
