# The images of the agent and of `sandbox serve`. From the top of the module:
#
#   docker build -f deploy/Dockerfile -t REPOSITORY/sandbox-agent:VERSION .
#   docker build -f deploy/Dockerfile -t REPOSITORY/sandbox:VERSION --target serve .
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
ARG TARGETARCH
WORKDIR /src
COPY . .
RUN CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath -ldflags='-s -w' -o /programs/ ./cmd/...

FROM scratch AS serve
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /programs/sandbox /sandbox
ENTRYPOINT ["/sandbox"]

FROM scratch
COPY --from=build /programs/sandbox-agent /sandbox-agent
