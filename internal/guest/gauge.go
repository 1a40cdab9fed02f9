//go:build linux

package guest

import (
	"errors"
	"fmt"

	"github.com/sandbox/sandbox/provider"
)

// A Gauge measures a guest from inside, where the host cannot.
type Gauge interface {
	Usage() provider.Usage
	// Unreclaimable is the bytes that count against the memory limit.
	Unreclaimable() int64
	// OOMKills counts the processes that the kernel killed for lack of memory.
	OOMKills() int
}

func (g *guest) Usage() (provider.Usage, error) {
	if g.opts.Gauge == nil {
		return provider.Usage{}, fmt.Errorf("the guest cannot measure itself: %w", errors.ErrUnsupported)
	}
	return g.opts.Gauge.Usage(), nil
}
