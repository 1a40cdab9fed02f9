# The agent's image, for kubernetes.Options.AgentImage. From the top of the module:
#
#   docker build -f deploy/Dockerfile -t REPOSITORY/sandbox-agent:VERSION .
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
ARG TARGETARCH
WORKDIR /src
COPY . .
RUN CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath -ldflags='-s -w' -o /sandbox-agent ./cmd/sandbox-agent

FROM scratch
COPY --from=build /sandbox-agent /sandbox-agent
