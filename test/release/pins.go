//go:build sandbox_pins

package release

// This file is never built. Its imports make `go mod tidy` keep two requirements in go.mod, which raise those
// modules for every program that uses this one.
//
// gVisor and the Firecracker SDK require old versions of containerd and genproto. Those versions still contain the
// packages that have since moved to the modules containerd/api and genproto/googleapis/rpc. Under a go.work file
// the go command reads the whole module graph, finds such a package twice, and reports an ambiguous import.
import (
	_ "github.com/containerd/containerd/defaults"
	_ "google.golang.org/genproto/protobuf/field_mask"
)
