//go:build linux

package guest

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// A Gauge measures a guest from inside, for a host that cannot measure it from outside.
type Gauge interface {
	// Usage returns the processor time and the memory that the guest uses.
	Usage() provider.Usage
	// Unreclaimable returns the bytes that count against the memory limit.
	Unreclaimable() int64
	// OOMKills counts the processes that the kernel has killed for lack of memory.
	OOMKills() int
}

// Usage reads the agent's Gauge.
func (a *agent) Usage() (provider.Usage, error) {
	if a.opts.Gauge == nil {
		return provider.Usage{}, fmt.Errorf("%w: the guest cannot measure itself", errors.ErrUnsupported)
	}
	return a.opts.Gauge.Usage(), nil
}

// DiskUsage returns the bytes in use on the filesystem that holds the guest's changes.
func (*agent) DiskUsage() (int64, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs("/", &stat); err != nil {
		return 0, err
	}
	return int64(stat.Blocks-stat.Bfree) * stat.Bsize, nil
}
