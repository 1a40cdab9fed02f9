package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/process"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/sys/hostcopy"
	"github.com/sandbox/sandbox/internal/visit"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

// This file is the owner's end of a [Connection]. Each call is one that the owner's own caller could make.

// visitors is a sandbox's server, and what that has to tell at the end.
type visitors struct {
	server *visit.Server
	// released is closed once the last save is done, and releaseErr is its outcome.
	released   chan struct{}
	releaseErr error
	// stops is held for reading by each call to stop, whose answer must come before that of the wait.
	stops sync.RWMutex
}

// listen lets other processes connect, unless the configuration says not to.
func (s *sandbox) listen() {
	if s.core.cfg.NoConnect {
		return
	}
	id := s.description.Get().ID
	v := &visitors{released: make(chan struct{})}
	var err error
	v.server, err = visit.Listen(filepath.Join(s.core.stateDir.DirOf(id), visit.Socket), func() wire.Workload {
		return &visited{sandbox: s, visitors: v, views: map[ProcessID]*process.Process{}}
	})
	if err != nil {
		s.core.cfg.Logger.Warn("other processes cannot connect to a sandbox", "id", id, "error", err)
		return
	}
	s.visitors = v
}

// stopListening tells the visitors that the sandbox has been released.
func (s *sandbox) stopListening(releaseErr error) {
	if v := s.visitors; v != nil {
		v.releaseErr = releaseErr
		close(v.released)
		v.server.Close()
	}
}

// visited is a sandbox as one visitor sees it. It is a [wire.Workload] and a [wire.Extension].
type visited struct {
	sandbox  *sandbox
	visitors *visitors

	// linkSource is set by a visitor that dials for a linked sandbox.
	linkSource atomic.Value

	// mu guards views, which has the commands that the gate has let this visitor start or attach to.
	mu    sync.Mutex
	views map[ProcessID]*process.Process
}

func (*visited) Kinds() wire.Kinds { return visit.Kinds }

func (v *visited) ServeExtension(ctx context.Context, name string, c wire.Call) error {
	s := v.sandbox
	switch name {
	case visit.Info:
		info, err := json.Marshal(s.Info())
		return wire.Answer(ctx, c, func(any) ([]byte, error) { return info, err })
	case visit.Usage:
		return wire.Answer(ctx, c, func(any) (Usage, error) { return s.Usage(ctx) })
	case visit.Snapshot:
		return wire.Answer(ctx, c, func(o visit.SnapshotOptions) (snapshot.ID, error) {
			return s.Snapshot(ctx, SnapshotOptions{
				Dir: o.Dir, Exclude: o.Exclude, Memory: o.Memory, EvenIfMarked: o.EvenIfMarked, Labels: o.Labels,
			})
		})
	case visit.Link:
		return wire.Answer(ctx, c, func(source string) (struct{}, error) {
			err := catalog.CheckName(source)
			if err == nil {
				v.linkSource.Store(source)
			}
			return struct{}{}, err
		})
	case visit.Stop:
		v.visitors.stops.RLock()
		defer v.visitors.stops.RUnlock()
		wire.Report(ctx, c, v.stop(ctx))
		return nil
	case visit.Wait:
		if err := v.awaitRelease(ctx); err != nil {
			return err
		}
		v.visitors.stops.Lock()
		defer v.visitors.stops.Unlock()
		return s.Err()
	}
	return fmt.Errorf("%w: the sandbox's owner has no call %.40q", errors.ErrUnsupported, name)
}

// stop is Close for a visitor. An ephemeral sandbox keeps its workspace, as when it times out.
func (v *visited) stop(ctx context.Context) error {
	go v.sandbox.saveAndRelease(context.Background(), errs.Wrap(ErrDead, ErrStopped)) //nolint:errcheck // see releaseErr
	if err := v.awaitRelease(ctx); err != nil {
		return err
	}
	if cause := v.sandbox.Err(); errors.Is(cause, ErrDetached) { // the owner was first, and the sandbox runs on
		return cause
	}
	return v.visitors.releaseErr
}

func (v *visited) awaitRelease(ctx context.Context) error {
	select {
	case <-v.visitors.released:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (v *visited) Dial(ctx context.Context, port int) (wire.HalfCloser, error) {
	source, _ := v.linkSource.Load().(string)
	conn, err := v.sandbox.dialFor(ctx, source, port)
	if err != nil {
		return nil, err
	}
	return conn.(guestConn), nil
}

func (v *visited) Processes() provider.Processes { return visitedProcesses{v} }

func (v *visited) Files(_ context.Context, user string) (provider.Files, error) {
	return visitedFiles{v.sandbox.Files().As(user)}, nil
}

// visitedProcesses are a sandbox's commands, behind its gate.
type visitedProcesses struct{ *visited }

func (v visitedProcesses) Start(ctx context.Context, cmd provider.Command) (_ ProcessID, _ provider.Output, err error) {
	ctx, end := v.sandbox.begin(ctx, "start")
	defer end(&err)
	p, err := v.sandbox.launch(ctx, Cmd{
		Args: cmd.Args, Env: cmd.Env, Dir: cmd.Dir, User: cmd.User, OpenStdin: cmd.Input,
		Terminal: cmd.Terminal, Timeout: cmd.Timeout, Label: cmd.Label, OnRestore: cmd.OnRestore, shell: cmd.Shell,
	})
	if err != nil {
		return 0, nil, err
	}
	v.add(p)
	return p.ID(), p.Relay(true), nil
}

func (v visitedProcesses) Attach(ctx context.Context, id ProcessID, offset int64) (provider.Output, error) {
	p, err := v.sandbox.attach(ctx, id, offset)
	if err != nil {
		return nil, err
	}
	v.add(p)
	return p.Relay(false), nil
}

func (v visitedProcesses) add(p *process.Process) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.views[p.ID()] = p
}

// with calls use with the visitor's view of a command.
func (v visitedProcesses) with(id ProcessID, use func(*process.Process) error) error {
	v.mu.Lock()
	p := v.views[id]
	v.mu.Unlock()
	if p == nil {
		return ErrNoProcess
	}
	return use(p)
}

func (v visitedProcesses) List(ctx context.Context) ([]ProcessInfo, error) {
	return v.sandbox.Processes(ctx)
}

func (v visitedProcesses) Input(ctx context.Context, id ProcessID, data []byte) error {
	return v.with(id, func(p *process.Process) error { return p.Input(ctx, data) })
}

func (v visitedProcesses) CloseInput(ctx context.Context, id ProcessID) error {
	return v.with(id, func(p *process.Process) error { return p.CloseInput(ctx) })
}

func (v visitedProcesses) Signal(ctx context.Context, id ProcessID, sig Signal) error {
	return v.with(id, func(p *process.Process) error { return p.Signal(ctx, sig) })
}

func (v visitedProcesses) Resize(ctx context.Context, id ProcessID, size WindowSize) error {
	return v.with(id, func(p *process.Process) error { return p.Resize(ctx, size) })
}

func (v visitedProcesses) Kill(_ context.Context, id ProcessID, timedOut bool) error {
	return v.with(id, func(p *process.Process) error { return p.KillRelayed(timedOut) })
}

// Forget drops only the visitor's view, since the owner may not have the command's result yet.
func (v visitedProcesses) Forget(_ context.Context, id ProcessID) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	delete(v.views, id)
	return nil
}

// visitedFiles are a sandbox's files, behind its gate.
type visitedFiles struct{ files Files }

// withoutPath drops the operation and the path from an error, since the visitor adds its own.
func withoutPath(err error) error {
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		return failure.Err
	}
	return err
}

func (v visitedFiles) Open(ctx context.Context, path string, offset int64) (io.ReadCloser, FileInfo, error) {
	r, info, err := v.files.open(ctx, path, offset)
	return r, info, withoutPath(err)
}

func (v visitedFiles) Write(ctx context.Context, path string, r io.Reader, mode fs.FileMode) error {
	return withoutPath(v.files.Write(ctx, path, r, mode))
}

func (v visitedFiles) Stat(ctx context.Context, path string, followLink bool) (FileInfo, error) {
	info, err := v.files.stat(ctx, "stat", path, followLink)
	return info, withoutPath(err)
}

func (v visitedFiles) List(ctx context.Context, dir string) ([]FileInfo, error) {
	list, err := v.files.List(ctx, dir)
	return list, withoutPath(err)
}

func (v visitedFiles) Search(ctx context.Context, path string, s Search, found func(Match) error) error {
	return withoutPath(v.files.search(ctx, path, s, found))
}

func (v visitedFiles) Mkdir(ctx context.Context, dir string, mode fs.FileMode) error {
	return withoutPath(v.files.Mkdir(ctx, dir, mode))
}

func (v visitedFiles) Rename(ctx context.Context, from, to string) error {
	return withoutPath(v.files.Rename(ctx, from, to))
}

func (v visitedFiles) Remove(ctx context.Context, path string, recursive bool) error {
	if recursive {
		return withoutPath(v.files.RemoveAll(ctx, path))
	}
	return withoutPath(v.files.Remove(ctx, path))
}

func (v visitedFiles) Chmod(ctx context.Context, path string, mode fs.FileMode) error {
	return withoutPath(v.files.Chmod(ctx, path, mode))
}

func (v visitedFiles) Chown(ctx context.Context, path string, uid, gid int) error {
	return withoutPath(v.files.Chown(ctx, path, uid, gid))
}

func (v visitedFiles) SetAttribute(ctx context.Context, path, name, value string) error {
	return withoutPath(v.files.SetAttribute(ctx, path, name, value))
}

func (v visitedFiles) SetModTime(ctx context.Context, path string, modified time.Time) error {
	return withoutPath(v.files.SetModTime(ctx, path, modified))
}

func (v visitedFiles) Symlink(ctx context.Context, target, path string) error {
	return withoutPath(v.files.Symlink(ctx, target, path))
}

func (v visitedFiles) Link(ctx context.Context, target, path string) error {
	return withoutPath(v.files.Link(ctx, target, path))
}

func (v visitedFiles) Pack(ctx context.Context, dir string, w io.Writer) error {
	pack := func(files provider.Files, receipt *gate.Receipt) error {
		return files.Pack(ctx, dir, hostcopy.CountingWriter(w, &receipt.Sent))
	}
	return withoutPath(v.files.runGated(ctx, audit.Action{Op: "copy out", Path: dir}, pack, dir))
}

func (v visitedFiles) Unpack(ctx context.Context, dir string, r io.Reader) error {
	unpack := func(files provider.Files, receipt *gate.Receipt) error {
		return files.Unpack(ctx, dir, hostcopy.Counting(r, &receipt.Received))
	}
	return withoutPath(v.files.runGated(ctx, audit.Action{Op: "copy in", Path: dir}, unpack, dir))
}

func (v visitedFiles) Watch(ctx context.Context, dir string, recursive bool) (Watcher, error) {
	watcher, err := v.files.Watch(ctx, dir, recursive)
	return watcher, withoutPath(err)
}
