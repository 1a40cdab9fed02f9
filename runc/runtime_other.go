//go:build !linux

package runc

import (
	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/engine/unavailable"
	"github.com/sandbox/sandbox/provider"
)

func newProvider(container.Options) provider.Provider {
	return unavailable.Provider(name, provider.Container)
}
