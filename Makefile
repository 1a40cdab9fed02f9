# The engines and tools that scripts/setup builds come first.
export PATH := $(CURDIR)/.tools/bin:$(PATH)

# As root, a test that would be skipped fails instead.
STRICT := $(if $(filter 0,$(shell id -u)),SANDBOX_TEST_STRICT=1)

.PHONY: test test-race test-full lint cross bench setup

test: setup
	$(STRICT) go test -timeout 15m ./...

# The engines' own processes are not instrumented, so one engine of each kind is enough.
test-race: setup
	$(STRICT) go test -race -timeout 15m -skip 'Rootless|Esbuild' . ./internal/... ./runc ./wasm

# The conformance suite at its full sizes: gigabytes, and hundreds of rounds.
test-full: setup
	$(STRICT) SANDBOX_TEST_FULL=1 go test -timeout 2h -p 1 -run 'Conformance$$' ./...

lint:
	scripts/setup lint
	go vet ./...
	golangci-lint run
	go mod tidy -diff

cross:
	CGO_ENABLED=0 GOOS=linux GOARCH=arm64 go build ./...
	CGO_ENABLED=0 GOOS=darwin GOARCH=arm64 go build ./...
	CGO_ENABLED=0 GOOS=windows GOARCH=amd64 go build ./...

bench: setup
	go test -run '^$$' -bench . -benchtime 5s ./bench

setup:
	scripts/setup
