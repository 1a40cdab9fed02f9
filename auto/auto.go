// Package auto lists the engines that run on the local machine.
package auto

import (
	"github.com/sandbox/sandbox/firecracker"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/runc"
	"github.com/sandbox/sandbox/wasm"
)

// Providers returns a provider for each engine, with its default options. Engines that are not installed stay in the
// list, so that an error can say how to get them. Wasm comes first because its probe is free, and runc last because
// it shares the host's kernel.
func Providers() []provider.Provider {
	return []provider.Provider{
		wasm.New(wasm.Options{}),
		firecracker.New(firecracker.Options{}),
		gvisor.New(gvisor.Options{}),
		runc.New(runc.Options{}),
	}
}
