# The images of the agent and of `sandbox serve`. From the top of the module:
#
#   sandbox build -f deploy/Dockerfile --allow-all --memory 4G -t sandbox-agent .
#   sandbox build -f deploy/Dockerfile --allow-all --memory 4G -t sandbox --target serve .
#
# Then upload each with `sandbox images push`.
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
