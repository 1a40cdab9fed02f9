package firecracker

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/sys/fileops"
)

const (
	trimInterval = 2 * time.Second
	// leastTrim is how many freed bytes are worth freezing a guest's disk for.
	leastTrim = 8 << 20
	// After a slow trim, the next waits restFactor times as long, up to longestRest, so that the guest can write.
	restFactor  = 20
	longestRest = 30 * time.Second
)

// A trimmer gives the host back the space that a guest has freed. Firecracker's disks have no
// discard, so the agent freezes its filesystem and lists the free extents, and the host punches
// them out of the disk's file. A guest that lies destroys only its own files.
type trimmer struct {
	guest *agent.Instance
	path  string
	// turn is held for each trim, and by whoever needs the disk not to be frozen.
	turn chan struct{}
	// done is closed after the guest has ended, when no more is punched.
	done chan struct{}
	// overhead is what the file took beyond the guest's files, after the last trim.
	overhead int64
}

func startTrimmer(guest *agent.Instance, path string) *trimmer {
	t := &trimmer{guest: guest, path: path, turn: make(chan struct{}, 1), done: make(chan struct{})}
	go t.run()
	return t
}

func (t *trimmer) run() {
	defer close(t.done)
	for rest := trimInterval; ; {
		select {
		case <-t.guest.Done():
			return
		case <-time.After(rest):
		}
		t.turn <- struct{}{}
		began := time.Now()
		// A trim that was cancelled would leave the disk frozen. This one ends with the guest.
		err := t.trimIfWorthwhile(context.Background())
		<-t.turn
		if errors.Is(err, errors.ErrUnsupported) { // the agent of protocol 1, in a memory snapshot
			return
		}
		rest = min(max(trimInterval, restFactor*time.Since(began)), longestRest)
	}
}

// pause waits for a trim that has begun, and lets none begin until resume is called.
func (t *trimmer) pause(ctx context.Context) (resume func(), _ error) {
	select {
	case t.turn <- struct{}{}:
		return func() { <-t.turn }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (t *trimmer) trimIfWorthwhile(ctx context.Context) error {
	before, err := os.Stat(t.path)
	if err != nil {
		return err
	}
	mostFreed := fileops.Allocated(before) - t.overhead
	if mostFreed < leastTrim {
		return nil
	}
	used, err := t.guest.DiskUsage(ctx)
	if err != nil || mostFreed-used < leastTrim {
		return err
	}
	file, err := os.OpenFile(t.path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return t.guest.Trim(ctx, func(free []wire.Extent) {
		punch(file, before.Size(), free)
		if after, err := file.Stat(); err == nil {
			t.overhead = max(0, fileops.Allocated(after)-used)
		}
	})
}

// punch makes holes of those extents that lie within a file of the given size.
func punch(file *os.File, size int64, extents []wire.Extent) {
	const mode = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE
	for _, extent := range extents[:min(len(extents), wire.MaxExtents)] {
		if extent.Offset < 0 || extent.Length <= 0 || extent.Length > size-extent.Offset {
			continue
		}
		if unix.Fallocate(int(file.Fd()), mode, extent.Offset, extent.Length) != nil {
			return // the host's filesystem has no holes, or is failing; the space stays taken
		}
	}
}
