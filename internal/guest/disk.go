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
	// Sync writes out the cache. A disk that fails ends the machine, so that no exit or output follows a lost write.
	Sync() error
	// FreezeDisk and ThawDisk are described at [wire.DiskGuest].
	FreezeDisk() ([]wire.Extent, error)
	ThawDisk() error
}

// A flusher syncs a [Disk] before the host hears of what was written to it: before a command's
// output and exit, and before the answer to a change of files.
type flusher struct {
	Disk
	isOn atomic.Bool

	// syncing is held for each Sync.
	syncing sync.Mutex
	mu      sync.Mutex
	next    *flush // one that has not begun, guarded by mu
}

// A flush is one Sync, shared by all who asked before it began.
type flush struct {
	done chan struct{}
	err  error
}

// withDisk returns what the host is served: g itself if disk is nil. It must come before the first command.
func withDisk(g *guest, disk Disk) wire.Guest {
	if disk == nil {
		return g
	}
	d := diskGuest{g, &flusher{Disk: disk}}
	g.table = proctable.New(d.spawnFlushed)
	go d.flushRegularly()
	return d
}

func (f *flusher) SetFlushing(on bool) { f.isOn.Store(on) }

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

func (f *flusher) runNext() {
	f.syncing.Lock()
	defer f.syncing.Unlock()
	f.mu.Lock()
	current := f.next
	f.next = nil
	f.mu.Unlock()
	current.err = f.Sync()
	close(current.done)
}

// after flushes, if that is on, once a change has succeeded.
func (f *flusher) after(ctx context.Context, changeErr error) error {
	if changeErr != nil || !f.isOn.Load() {
		return changeErr
	}
	return f.Flush(ctx)
}

// A diskGuest is a [wire.DiskGuest].
type diskGuest struct {
	*guest
	*flusher
}

// flushRegularly leaves the disk alone while the workload uses no processor time.
func (d diskGuest) flushRegularly() {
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

// Changes flushes first, since a write that the disk refused would be read as zeros.
func (d diskGuest) Changes(ctx context.Context, n int, w provider.TreeWriter) error {
	if err := d.Flush(ctx); err != nil {
		return err
	}
	return d.guest.Changes(ctx, n, w)
}

// Walk flushes first, as Changes does.
func (d diskGuest) Walk(ctx context.Context, walk wire.Walk, w provider.TreeWriter) error {
	if err := d.Flush(ctx); err != nil {
		return err
	}
	return d.guest.Walk(ctx, walk, w)
}

func (d diskGuest) spawnFlushed(
	ctx context.Context, cmd provider.Command, stdout, stderr io.Writer,
) (proctable.Child, error) {
	unkilled, markKilled := context.WithCancel(context.Background())
	// A disk that fails ends the machine, so only a kill ends a flush early.
	flush := func() { _ = d.after(unkilled, nil) }
	child, err := d.spawn(ctx, cmd, flushedWriter{stdout, flush}, flushedWriter{stderr, flush})
	if err != nil {
		markKilled()
		return nil, err
	}
	return flushedChild{child, flush, markKilled}, nil
}

type flushedWriter struct {
	to    io.Writer
	flush func()
}

func (w flushedWriter) Write(p []byte) (int, error) {
	w.flush()
	return w.to.Write(p)
}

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

// Kill ends the waiting for flushes, so that a slow disk cannot hold up a timeout.
func (c flushedChild) Kill(ctx context.Context) error {
	c.markKilled()
	return c.Child.Kill(ctx)
}

func (d diskGuest) Files(ctx context.Context, user string) (provider.Files, error) {
	all, err := d.guest.Files(ctx, user)
	if err != nil {
		return nil, err
	}
	return flushedFiles{all.(files), d.flusher}, nil
}

// flushedFiles overrides each method that changes a file.
type flushedFiles struct {
	files
	flusher *flusher
}

func (f flushedFiles) Write(ctx context.Context, name string, r io.Reader, mode fs.FileMode) error {
	return f.flusher.after(ctx, f.files.Write(ctx, name, r, mode))
}

func (f flushedFiles) Unpack(ctx context.Context, dir string, r io.Reader) error {
	return f.flusher.after(ctx, f.files.Unpack(ctx, dir, r))
}

func (f flushedFiles) Mkdir(ctx context.Context, dir string, mode fs.FileMode) error {
	return f.flusher.after(ctx, f.files.Mkdir(ctx, dir, mode))
}

func (f flushedFiles) Rename(ctx context.Context, from, to string) error {
	return f.flusher.after(ctx, f.files.Rename(ctx, from, to))
}

func (f flushedFiles) Remove(ctx context.Context, name string, recursive bool) error {
	return f.flusher.after(ctx, f.files.Remove(ctx, name, recursive))
}

func (f flushedFiles) Chmod(ctx context.Context, name string, mode fs.FileMode) error {
	return f.flusher.after(ctx, f.files.Chmod(ctx, name, mode))
}

func (f flushedFiles) Chown(ctx context.Context, name string, uid, gid int) error {
	return f.flusher.after(ctx, f.files.Chown(ctx, name, uid, gid))
}

func (f flushedFiles) SetAttribute(ctx context.Context, name, attribute, value string) error {
	return f.flusher.after(ctx, f.files.SetAttribute(ctx, name, attribute, value))
}

func (f flushedFiles) Symlink(ctx context.Context, target, name string) error {
	return f.flusher.after(ctx, f.files.Symlink(ctx, target, name))
}

func (f flushedFiles) Link(ctx context.Context, target, name string) error {
	return f.flusher.after(ctx, f.files.Link(ctx, target, name))
}
