services:
  web:
    image: built:shop
    command: [/usr/bin/python3, /app/web.py]
    env_file: web.env
    volumes:
      - ./web.py:/app/web.py:ro
    ports: ["8000"]
    depends_on:
      schema: {condition: service_completed_successfully}
      cache: {condition: service_healthy}
    healthcheck:
      test: curl -fs localhost:8000/count
  schema:
    image: built:shop
    command: psql -h db -U app postgres -c "create table if not exists orders (item text)"
    depends_on:
      db: {condition: service_healthy}
  db:
    image: built:shop
    user: nobody
    environment:
      PGDATA: /data/db
    entrypoint: [sh, -ec]
    command:
      - |
        PATH=$$PATH:$$(echo /usr/lib/postgresql/*/bin)
        [ -d /data/db ] || initdb --no-sync --no-locale -U app
        rm -f /data/db/postmaster.pid  # a health check may now have the id in it
        exec postgres -k /tmp -c shared_buffers=16MB
    volumes:
      - data:/data
    healthcheck:
      test: [CMD, pg_isready, -h, localhost, -U, app]
  cache:
    image: built:shop
    # Debian has the server in its package of tools, under this name.
    command: [bash, -c, "exec -a redis-server redis-check-rdb --save ''"]
    healthcheck:
      test: [CMD, redis-cli, ping]
volumes:
  data:
