//go:build !linux

package firecracker

import (
	"github.com/sandbox/sandbox/internal/engine/unavailable"
	"github.com/sandbox/sandbox/provider"
)

func newProvider(Options) provider.Provider { return unavailable.Provider(name, provider.MicroVM) }
