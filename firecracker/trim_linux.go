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
	// minTrimBytes is how many freed bytes are worth freezing a guest's disk for.
	minTrimBytes = 8 << 20
	// After a slow trim, the next waits backoffFactor times as long, up to maxTrimInterval, so that the guest can write.
	backoffFactor   = 20
	maxTrimInterval = 30 * time.Second
)

// A trimmer gives the host back the space that a guest has freed. Firecracker's disks have no discard, so the agent
// freezes its filesystem and lists the free extents, and the host punches them out of the disk's file. A guest that
// lies destroys only its own files.
type trimmer struct {
	agent *agent.Instance
	path  string
	// busy is a lock whose wait can be cancelled. It is held for each trim, and by whoever needs the disk not frozen.
	busy chan struct{}
	// done is closed after the guest has ended, when the trimmer will punch no more holes.
	done chan struct{}
	// overhead is how many more bytes the file took than the guest's files did, after the last trim. busy guards it.
	overhead int64
}

// startTrimmer trims the disk's file at path in the background, until the guest ends.
func startTrimmer(instance *agent.Instance, path string) *trimmer {
	t := &trimmer{agent: instance, path: path, busy: make(chan struct{}, 1), done: make(chan struct{})}
	go t.run()
	return t
}

func (t *trimmer) run() {
	defer close(t.done)
	interval := trimInterval
	for {
		select {
		case <-t.agent.Done():
			return
		case <-time.After(interval):
		}
		t.busy <- struct{}{}
		began := time.Now()
		// A cancelled trim would leave the disk frozen, so a trim ends early only when the guest does.
		err := t.trimIfWorthwhile(context.Background())
		<-t.busy
		if errors.Is(err, errors.ErrUnsupported) { // the first release's agent, from a memory snapshot
			return
		}
		interval = min(max(trimInterval, backoffFactor*time.Since(began)), maxTrimInterval)
	}
}

// pause waits for a trim that has begun, and lets none begin until resume is called.
func (t *trimmer) pause(ctx context.Context) (resume func(), _ error) {
	select {
	case t.busy <- struct{}{}:
		return func() { <-t.busy }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// trimIfWorthwhile trims if that would free at least minTrimBytes. It asks the guest only if the file is large enough.
func (t *trimmer) trimIfWorthwhile(ctx context.Context) error {
	before, err := os.Stat(t.path)
	if err != nil {
		return err
	}
	mostToFree := fileops.Allocated(before) - t.overhead
	if mostToFree < minTrimBytes {
		return nil
	}
	used, err := t.agent.DiskUsage(ctx)
	if err != nil || mostToFree-used < minTrimBytes {
		return err
	}
	file, err := os.OpenFile(t.path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return t.agent.Trim(ctx, func(free []wire.Extent) {
		punch(file, before.Size(), free)
		if after, err := file.Stat(); err == nil {
			t.overhead = max(0, fileops.Allocated(after)-used)
		}
	})
}

// punch makes a hole of each extent that lies within a file of the given size.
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
