package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// CopyIn copies a host file to guestPath, or merges a host directory's contents
// into it. Links inside a directory are copied as links, never followed.
func (f Files) CopyIn(ctx context.Context, hostPath, guestPath string) error {
	info, err := os.Stat(hostPath)
	if err != nil {
		return err
	}
	action := audit.Action{Op: "copy in", Path: guestPath}
	if action.Source, err = hostfs.Resolve(hostPath); err != nil {
		return err
	}
	if err := f.box.manager().checkHidesState(action.Source); err != nil {
		return err
	}
	if !info.IsDir() {
		return f.copyFileIn(ctx, action, info)
	}
	root, err := os.OpenRoot(action.Source)
	if err != nil {
		return err
	}
	defer root.Close()
	return f.pass(ctx, action, func(guest provider.Files, receipt *receipt) error {
		return pipe(ctx,
			func(ctx context.Context, w io.Writer) error { return hostFiles(root).Pack(ctx, ".", w) },
			func(ctx context.Context, r io.Reader) error {
				return guest.Unpack(ctx, guestPath, countingReader{r, &receipt.received})
			})
	}, guestPath)
}

func (f Files) copyFileIn(ctx context.Context, action audit.Action, info os.FileInfo) error {
	if !info.Mode().IsRegular() {
		return &os.PathError{Op: action.Op, Path: action.Source, Err: fileops.ErrNotRegular}
	}
	file, err := os.Open(action.Source)
	if err != nil {
		return err
	}
	defer file.Close()
	return f.write(ctx, action, file, info.Mode().Perm())
}

// CopyOut copies a guest file to hostPath, or merges a guest directory's
// contents into it. Nothing is written outside hostPath, nothing is setuid, and
// no more than [Config.MaxCopyOut] is taken. Links are copied as links and may
// point anywhere: read the result through an [os.Root], and never name a
// hostPath below one. A hostPath that is itself a link is refused.
func (f Files) CopyOut(ctx context.Context, guestPath, hostPath string) error {
	info, err := f.Stat(ctx, guestPath)
	if err != nil {
		return err
	}
	if hostPath, err = filepath.Abs(hostPath); err != nil {
		return err
	}
	return f.pass(ctx, audit.Action{Op: "copy out", Path: guestPath, Target: hostPath}, func(guest provider.Files, receipt *receipt) error {
		root, err := f.box.manager().openTarget(hostPath, info.Mode.IsDir())
		if err != nil {
			return err
		}
		defer root.Close()
		host, most := hostFiles(root), f.box.shared.cfg.MaxCopyOut
		if info.Mode.IsDir() {
			return pipe(ctx,
				func(ctx context.Context, w io.Writer) error { return guest.Pack(ctx, guestPath, w) },
				func(ctx context.Context, r io.Reader) error {
					return host.UnpackWithin(ctx, ".", countingReader{r, &receipt.sent}, most)
				})
		}
		r, _, err := guest.Open(ctx, guestPath, 0)
		if err != nil {
			return err
		}
		defer r.Close()
		return host.Write(ctx, filepath.Base(hostPath), &boundedReader{countingReader{r, &receipt.sent}, most}, info.Mode.Perm()&^0o022|0o400)
	}, guestPath)
}

// openTarget opens the host directory that a copy goes to, or that its one file goes in.
func (m *Manager) openTarget(hostPath string, isDir bool) (*os.Root, error) {
	if existing, err := os.Lstat(hostPath); err == nil && existing.Mode()&fs.ModeSymlink != 0 {
		return nil, fmt.Errorf("%s is a link, which a guest may have left; name its target", hostPath)
	}
	dir, name := hostPath, ""
	if !isDir {
		dir, name = filepath.Split(hostPath)
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	dir, err := hostfs.Resolve(dir)
	if err := cmp.Or(err, m.checkHidesState(filepath.Join(dir, name))); err != nil {
		return nil, err
	}
	return os.OpenRoot(dir)
}

func hostFiles(root *os.Root) fileops.Files {
	return fileops.Files{FS: fileops.Root{Root: root}, Dir: "."}
}

// pipe runs both ends of a copy, and returns the error of the one that failed first.
func pipe(ctx context.Context, produce func(context.Context, io.Writer) error, consume func(context.Context, io.Reader) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	finished := errors.New("finished")
	r, w := io.Pipe()
	produced := make(chan struct{})
	go func() {
		defer close(produced)
		err := produce(ctx, w)
		if err != nil {
			cancel(err)
		}
		w.CloseWithError(err)
	}()
	if err := consume(ctx, r); err != nil {
		cancel(err)
	}
	cancel(finished)
	r.Close()
	<-produced
	if err := context.Cause(ctx); !errors.Is(err, finished) {
		return err
	}
	return nil
}

// A boundedReader fails, where [io.LimitReader] would cut a file short.
type boundedReader struct {
	io.Reader
	left int64
}

func (r *boundedReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if r.left -= int64(n); r.left < 0 {
		return 0, fmt.Errorf("%w: larger than Config.MaxCopyOut", ErrLimit)
	}
	return n, err
}
