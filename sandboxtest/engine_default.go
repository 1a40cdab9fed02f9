//go:build !sandbox_runc && !sandbox_gvisor

package sandboxtest

import (
	"github.com/sandbox/sandbox/wasm"
	"github.com/sandbox/sandbox/provider"
)

func newProvider() provider.Provider { return wasm.New(wasm.Options{}) }
