//go:build linux

package guest

import (
	"context"
	"io"
	"io/fs"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/sys/proctable"
	"github.com/sandbox/sandbox/provider"
)

// flushInterval is how often the writes of a workload that prints nothing are flushed.
const flushInterval = time.Second

// A Disk holds the changes of a guest that has its own kernel, and so its own page cache.
type Disk interface {
	// Sync writes out the page cache. If the disk fails, Sync ends the machine, so that the host never sees an exit
	// or output that followed a lost write.
	Sync() error
	// FreezeDisk and ThawDisk are described at [wire.DiskAgent].
	FreezeDisk() ([]wire.Extent, error)
	ThawDisk() error
}

// A flusher syncs a [Disk] before the host learns of what was written to the disk: before a command's output and
// exit, and before the answer to a change of files.
type flusher struct {
	Disk
	// isOn says that the host wants flushes, because the files are to outlast the guest.
	isOn atomic.Bool
	// isFrozen is set from FreezeDisk until ThawDisk.
	isFrozen atomic.Bool

	// syncMu is held for each Sync. It is taken before mu.
	syncMu sync.Mutex
	// mu guards next, which is the flush that has been asked for and has not begun.
	mu   sync.Mutex
	next *flush
}

// A flush is one Sync, shared by all callers who asked before it began.
type flush struct {
	done chan struct{}
	err  error // set before done is closed
}

// withDisk wraps a so that it flushes disk. It returns a unchanged if disk is nil. It replaces the table of
// commands, so it must be called before the first command starts.
func withDisk(a *agent, disk Disk) wire.Agent {
	if disk == nil {
		return a
	}
	d := diskAgent{a, &flusher{Disk: disk}}
	a.table = proctable.New(d.spawnFlushed)
	go d.flushRegularly()
	return d
}

// SetFlushing implements [wire.DiskAgent].
func (f *flusher) SetFlushing(on bool) { f.isOn.Store(on) }

// FreezeDisk implements [wire.DiskAgent].
func (f *flusher) FreezeDisk() ([]wire.Extent, error) {
	free, err := f.Disk.FreezeDisk()
	f.isFrozen.Store(err == nil)
	return free, err
}

// ThawDisk implements [wire.DiskAgent]. It does nothing unless the disk is frozen.
func (f *flusher) ThawDisk() error {
	if !f.isFrozen.Swap(false) {
		return nil
	}
	return f.Disk.ThawDisk()
}

// Flush returns when all that has been written so far is on the disk.
func (f *flusher) Flush(ctx context.Context) error {
	f.mu.Lock()
	if f.next == nil {
		f.next = &flush{done: make(chan struct{})}
		go f.runNext()
	}
	awaited := f.next
	f.mu.Unlock()
	select {
	case <-awaited.done:
		return awaited.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// runNext waits for any Sync in progress, which may have missed the latest writes, and then runs f.next.
func (f *flusher) runNext() {
	f.syncMu.Lock()
	defer f.syncMu.Unlock()
	f.mu.Lock()
	current := f.next
	f.next = nil
	f.mu.Unlock()
	current.err = f.Sync()
	close(current.done)
}

// flushAfter flushes if a change succeeded and flushing is on. It returns the error of the change or of the flush.
func (f *flusher) flushAfter(ctx context.Context, changeErr error) error {
	if changeErr != nil || !f.isOn.Load() {
		return changeErr
	}
	return f.Flush(ctx)
}

// A diskAgent is an agent that flushes its disk. It implements [wire.DiskAgent].
type diskAgent struct {
	*agent
	*flusher
}

// TakeOver also thaws the disk, which a host that has gone discards no more of.
func (d diskAgent) TakeOver() error {
	if err := d.ThawDisk(); err != nil {
		return err
	}
	return d.agent.TakeOver()
}

// flushRegularly flushes once each flushInterval, unless the workload has used no processor time since the last flush.
func (d diskAgent) flushRegularly() {
	flushedAt := 0
	for range time.Tick(flushInterval) {
		if !d.isOn.Load() {
			continue
		}
		used := d.forker.readCounters("cpu.stat")["usage_usec"]
		if used != flushedAt {
			flushedAt = used
			_ = d.Flush(context.Background()) // a disk that fails ends the machine
		}
	}
}

// Changes flushes before it reads, since a write that the disk refused would be read as zeros.
func (d diskAgent) Changes(ctx context.Context, n int, w provider.TreeWriter) error {
	if err := d.Flush(ctx); err != nil {
		return err
	}
	return d.agent.Changes(ctx, n, w)
}

// Walk flushes before it reads, as Changes does.
func (d diskAgent) Walk(ctx context.Context, walk wire.Walk, w provider.TreeWriter) error {
	if err := d.Flush(ctx); err != nil {
		return err
	}
	return d.agent.Walk(ctx, walk, w)
}

// spawnFlushed starts a command whose output and exit each wait for a flush.
func (d diskAgent) spawnFlushed(
	ctx context.Context, cmd provider.Command, stdout, stderr io.Writer,
) (proctable.Child, error) {
	untilKilled, markKilled := context.WithCancel(context.Background())
	// A disk that fails ends the machine, so only a kill ends a flush early.
	flush := func() { _ = d.flushAfter(untilKilled, nil) }
	child, err := d.spawn(ctx, cmd, flushedWriter{stdout, flush}, flushedWriter{stderr, flush})
	if err != nil {
		markKilled()
		return nil, err
	}
	return flushedChild{child, flush, markKilled}, nil
}

// A flushedWriter flushes before each write.
type flushedWriter struct {
	to    io.Writer
	flush func()
}

func (w flushedWriter) Write(p []byte) (int, error) {
	w.flush()
	return w.to.Write(p)
}

// A flushedChild flushes before it reports its exit.
type flushedChild struct {
	proctable.Child
	flush      func()
	markKilled func()
}

func (c flushedChild) Wait() provider.Exit {
	exit := c.Child.Wait()
	c.flush()
	return exit
}

// Kill also stops the command's waits for flushes, so that a slow disk cannot hold up a timeout.
func (c flushedChild) Kill(ctx context.Context) error {
	c.markKilled()
	return c.Child.Kill(ctx)
}

// Files returns files that flush after each change.
func (d diskAgent) Files(ctx context.Context, user string) (provider.Files, error) {
	all, err := d.agent.Files(ctx, user)
	if err != nil {
		return nil, err
	}
	return flushedFiles{all.(files), d.flusher}, nil
}

// flushedFiles overrides each method of files that changes something, to flush afterwards.
type flushedFiles struct {
	files
	flusher *flusher
}

func (f flushedFiles) Write(ctx context.Context, name string, r io.Reader, mode fs.FileMode) error {
	return f.flusher.flushAfter(ctx, f.files.Write(ctx, name, r, mode))
}

func (f flushedFiles) Unpack(ctx context.Context, dir string, r io.Reader) error {
	return f.flusher.flushAfter(ctx, f.files.Unpack(ctx, dir, r))
}

func (f flushedFiles) Mkdir(ctx context.Context, dir string, mode fs.FileMode) error {
	return f.flusher.flushAfter(ctx, f.files.Mkdir(ctx, dir, mode))
}

func (f flushedFiles) Rename(ctx context.Context, from, to string) error {
	return f.flusher.flushAfter(ctx, f.files.Rename(ctx, from, to))
}

func (f flushedFiles) Remove(ctx context.Context, name string, recursive bool) error {
	return f.flusher.flushAfter(ctx, f.files.Remove(ctx, name, recursive))
}

func (f flushedFiles) Chmod(ctx context.Context, name string, mode fs.FileMode) error {
	return f.flusher.flushAfter(ctx, f.files.Chmod(ctx, name, mode))
}

func (f flushedFiles) Chown(ctx context.Context, name string, uid, gid int) error {
	return f.flusher.flushAfter(ctx, f.files.Chown(ctx, name, uid, gid))
}

func (f flushedFiles) SetAttribute(ctx context.Context, name, attribute, value string) error {
	return f.flusher.flushAfter(ctx, f.files.SetAttribute(ctx, name, attribute, value))
}

func (f flushedFiles) SetModTime(ctx context.Context, name string, modified time.Time) error {
	return f.flusher.flushAfter(ctx, f.files.SetModTime(ctx, name, modified))
}

func (f flushedFiles) Symlink(ctx context.Context, target, name string) error {
	return f.flusher.flushAfter(ctx, f.files.Symlink(ctx, target, name))
}

func (f flushedFiles) Link(ctx context.Context, target, name string) error {
	return f.flusher.flushAfter(ctx, f.files.Link(ctx, target, name))
}
