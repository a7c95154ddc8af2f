# Two replicas with their sidecars, PostgreSQL and Temporal, on one machine:
#   docker compose -f docker-compose.cluster.yml up --build --wait
# docs/operate/cluster.md names the variables that it needs.
name: workcell-cluster

x-replica: &replica
  extends: { file: docker-compose.yml, service: agent }
  environment:
    WORKCELL_DATABASE_URL: postgresql://workcell:${POSTGRES_PASSWORD:?Set it to a random value}@postgres/workcell?sslmode=disable
    WORKCELL_TEMPORAL_ADDRESS: temporal:7233
    WORKCELL_TOKEN: ${WORKCELL_TOKEN:?Set it to a random value}
    WORKCELL_SECRET_KEY: ${WORKCELL_SECRET_KEY:?Set it to a random value}

x-sidecar: &sidecar
  extends: { file: docker-compose.yml, service: sandbox }

x-healthy: &healthy
  condition: service_healthy

services:
  agent:
    <<: *replica
    depends_on: { postgres: *healthy, temporal: *healthy }

  sandbox:
    <<: *sidecar

  agent-2:
    <<: *replica
    command: [--listen, "0.0.0.0:50051", --sandbox, "sandbox-2:50052", --http, "0.0.0.0:8080", --plaintext]
    ports: !override
      - "127.0.0.1:${WORKCELL_PORT_2:-50061}:50051"
      - "127.0.0.1:${WORKCELL_HTTP_PORT_2:-8081}:8080"
    volumes: ["data-2:/data"]
    depends_on: { postgres: *healthy, temporal: *healthy, sandbox-2: *healthy }

  sandbox-2:
    <<: *sidecar
    ports: !override ["127.0.0.1:${WORKCELL_PREVIEW_PORT_2:-50063}:50053"]
    environment:
      WORKCELL_PREVIEW_URL: ${WORKCELL_PREVIEW_URL_2:-http://*.localhost:${WORKCELL_PREVIEW_PORT_2:-50063}}
    volumes: ["data-2:/data"]
    depends_on: { sandbox: *healthy } # which has then built the sandbox image for both

  # The agent's image, built on the server's for its pg_dump, which must be no older than the server.
  backup:
    <<: *replica
    profiles: [backup]
    build: { args: { BASE_IMAGE: "pgvector/pgvector:pg18" } }
    entrypoint: [workcell]
    command: [backup, --help]
    restart: "no"
    ports: !reset []
    healthcheck: { disable: true }
    depends_on: !override { postgres: *healthy }

  postgres:
    image: pgvector/pgvector:pg18
    restart: unless-stopped
    environment:
      POSTGRES_USER: workcell
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it to a random value}
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      # Over TCP, since the server that a first start runs for its setup has only a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, workcell]
      interval: 2s
      start_period: 1m

  # The development server. It has no volume, as replicas that start give it back what it lacks.
  temporal:
    image: temporalio/temporal:1.7.0
    restart: unless-stopped
    command: [server, start-dev, --headless, --ip, 0.0.0.0, --db-filename, /tmp/temporal.db]
    healthcheck:
      # A replica that starts before its namespace answers exits, and `up --wait` then fails.
      test: [CMD, temporal, operator, namespace, describe, --namespace, default, --address, "127.0.0.1:7233"]
      interval: 5s
      start_period: 1m

volumes:
  data:
  data-2:
  postgres:
