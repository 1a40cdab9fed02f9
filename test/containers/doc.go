// Package containers has only tests, which run dockerd, Podman and testcontainers-go in a guest, against a registry and
// servers on loopback. `make test-containers` runs them on gVisor, and `make test-firecracker` in a microVM.
package containers
