//go:build !sandbox_runc && !sandbox_gvisor && !sandbox_firecracker

package sandboxtest

import (
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/wasm"
)

func newProvider() provider.Provider { return wasm.New(wasm.Options{}) }
