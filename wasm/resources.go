package wasm

import (
	"context"
	"fmt"

	"github.com/sandbox/sandbox/provider"
)

// Usage reports memory but no processor time, since commands share the threads of the host's process.
func (i *instance) Usage() provider.Usage { return provider.Usage{Memory: i.memory.taken()} }

func (i *instance) DiskUsage(context.Context) (int64, error) { return i.fsys.Used(), nil }

// Resize changes the memory limit, unless the sandbox already uses more.
func (i *instance) Resize(_ context.Context, limits provider.Limits) error {
	b := &i.memory
	b.mu.Lock()
	defer b.mu.Unlock()
	if excess := b.used - limits.Memory; limits.Memory > 0 && excess > 0 {
		return fmt.Errorf("%w: the workload holds %d MiB more than that", provider.ErrLimit, excess>>20+1)
	}
	b.limit = limits.Memory
	return nil
}
