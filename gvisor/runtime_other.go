//go:build !linux

package gvisor

import (
	"github.com/sandbox/sandbox/internal/container"
	"github.com/sandbox/sandbox/internal/unavailable"
	"github.com/sandbox/sandbox/provider"
)

func newProvider(container.Options) provider.Provider {
	return unavailable.Provider(name, provider.UserKernel)
}
