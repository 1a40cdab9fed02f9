version: 1
listen: 127.0.0.1:3000
domain: sandboxes.test:3000
publicPorts: true
tls: {cert: cert.pem, key: key.pem}
keys:
  research: {fromFile: research.key}
  support: {fromEnv: DUMMY_KEY}
templates:
  base:
    image: host
    egress: {allow: [mirror.test]}
    pool:
      min: 2
      max: 8
      warmUp: echo ready
ceiling:
  allow: ["*.open.test"]
  allowAll: true
  memory: 4GiB
  cpus: 4
limits:
  sandboxes: 10
  snapshots: 20
  volumes: 30
  timeout: 1h
  upload: 1MiB
  requests: 1000
budget:
  sandboxes: 50
  memory: 32GiB
  cpus: 16
  overcommit: 2.5
