version: 1
isolation: [user-kernel, microvm]
persistence: filesystem
name: dev
from: abcdef
filesOnly: true
mounts:
  - {path: /cache, volume: pip}
  - {path: /data, snapshot: "123456"}
provider: gvisor
require: [terminals]
image: dir:rootfs
pull: true
env:
  MODE: test
  PORT: "8080"
user: nobody
dir: /src
limits:
  memory: 512MiB
  cpus: 1.5
  processes: 256
  disk: unlimited
lifetime: 10m
idleTimeout: 90
labels: {team: research}
binds:
  - host: src
    guest: /src
    writable: true
allowNewPrivileges: true
egress:
  allow: ["@mirrors", api.test]
  deny:
    - POST api.test/admin/*
  groups: {mirrors: ["*.mirror.test"]}
  allowAll: true
  routes:
    - {host: db.test:5432, address: 192.0.2.1:5432}
  secrets:
    - {name: API_KEY, for: [api.test], headers: [X-Token], fromEnv: DUMMY_KEY}
    - {name: OTHER_KEY, fromFile: other.key}
  inspectAll: true
  strict: true
  maxConnections: 16
  maxBytes: 1GiB
  maxTokens: 100000
