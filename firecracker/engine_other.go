//go:build !linux

package firecracker

import (
	"github.com/sandbox/sandbox/internal/container"
	"github.com/sandbox/sandbox/provider"
)

func newProvider(Options) provider.Provider { return container.Unavailable(name, provider.MicroVM) }
