//go:build linux

package container

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/cgroup"
	"github.com/sandbox/sandbox/internal/shed"
)

const timeToObeyRequest = 5 * time.Second

// A memoryWatch counts the processes that were killed for lack of memory, by the kernel or on request.
type memoryWatch struct {
	*shed.Watch
	group *cgroup.Group
	// seen is the kernel's count when a command last began or was killed.
	seen atomic.Int64
}

func (w *memoryWatch) kills() int {
	byKernel := w.group.OOMKills()
	w.seen.Store(int64(byKernel))
	return byKernel + w.Kills()
}

// killedSandbox reports whether there was a kill that no command accounts for.
func (w *memoryWatch) killedSandbox() bool { return int64(w.group.OOMKills()) > w.seen.Load() }

func (w *memoryWatch) run(instance *Guest) {
	w.Run(instance.Done(), instance.workloadMemory, func() {
		ctx, cancel := context.WithTimeout(context.Background(), timeToObeyRequest)
		defer cancel()
		_ = instance.Shed(ctx) // if it does not help, the kernel will
	})
}
