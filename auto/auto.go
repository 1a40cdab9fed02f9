// Package auto lists the engines that a program gets if it does not choose.
package auto

import (
	"github.com/sandbox/sandbox/firecracker"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/remote"
	"github.com/sandbox/sandbox/runc"
	"github.com/sandbox/sandbox/wasm"
)

// Providers returns a provider for each engine, with its default options. Engines that are not installed stay in the
// list, so that an error can say how to get them. Wasm comes first because its probe is free, and runc last because
// it shares the host's kernel.
//
// If SANDBOX_VIA is set, the engines that run Linux are those of the machine that it reaches. See package remote.
func Providers() []provider.Provider {
	linux := remote.FromEnvironment()
	if linux == nil {
		linux = []provider.Provider{
			firecracker.New(firecracker.Options{}),
			gvisor.New(gvisor.Options{}),
			runc.New(runc.Options{}),
		}
	}
	return append([]provider.Provider{wasm.New(wasm.Options{})}, linux...)
}
