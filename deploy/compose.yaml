# A small cluster on one Docker host. docs/cluster.md says what to change for production.
name: outlast

x-outlast: &outlast
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  restart: unless-stopped
  volumes: ["shared:/shared"]
  depends_on:
    postgres: {condition: service_healthy}
    temporal: {condition: service_healthy}
  env_file: .env  # the model, its key, and the two secrets below
  environment:
    OUTLAST_JOURNAL: postgresql://outlast@postgres/outlast
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
    OUTLAST_TOKEN: ${OUTLAST_TOKEN:?set it in deploy/.env}
    OUTLAST_TEMPORAL: temporal:7233

services:
  worker:
    <<: *outlast
    command: worker --agent support_team.py:support
    stop_grace_period: 35s  # longer than --grace
    deploy: {replicas: 3}

  server:
    <<: *outlast
    command: serve --agent support_team.py:support --host 0.0.0.0 --port 8000
    ports: ["127.0.0.1:8000:8000"]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: outlast
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: pg_isready --host 127.0.0.1 --username outlast
      interval: 2s
      retries: 30

  temporal:
    image: temporalio/temporal:1.9.1
    restart: unless-stopped
    command: server start-dev --ip 0.0.0.0 --headless --db-filename /home/temporal/temporal.db
    volumes: ["temporal:/home/temporal"]
    healthcheck:
      test: [CMD, temporal, workflow, count, --address, "127.0.0.1:7233"]
      interval: 2s
      retries: 30

volumes:
  postgres:
  shared:
  temporal:
