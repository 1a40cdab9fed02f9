listen: 0.0.0.0:3000
kubernetes:
  - agentImage: registry.example/sandbox-agent:1
    runtimeClass: gvisor
    isolation: user-kernel
templates:
  base:
    image: python:3.13-slim
    dir: /home/user
