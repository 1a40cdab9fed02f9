//go:build !linux

package kubernetes

import (
	"github.com/sandbox/sandbox/internal/engine/unavailable"
	"github.com/sandbox/sandbox/provider"
)

func newProvider(opts Options) provider.Provider {
	return unavailable.Provider(opts.name(), opts.Isolation)
}
