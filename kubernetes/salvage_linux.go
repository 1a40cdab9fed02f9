package kubernetes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	// remainsDir holds a stream of changes for each layer that came whole, and failureFile why the others did not.
	remainsDir  = "remains"
	failureFile = "failure"

	maxLayers = 1024
	// timeToDelete is kept back from a reclaim's time.
	timeToDelete = 10 * time.Second
)

// A passingError is no fault of the guest's, so its Pod is kept for another attempt.
type passingError struct{ error }

func (p passingError) Unwrap() error { return p.error }

// fetchRemains brings a Pod's changes to this machine. A guest that refuses loses them, and cannot keep its Pod that way.
func (e *engine) fetchRemains(ctx context.Context, c *cluster, name string, dirs provider.Dirs) error {
	whole := filepath.Join(dirs.Work, remainsDir)
	if _, err := os.Stat(whole); err == nil {
		return nil
	}
	partial := whole + ".partial"
	if err := errors.Join(os.RemoveAll(partial), os.Mkdir(partial, 0o700)); err != nil {
		return err
	}
	p, err := c.get(ctx, name)
	switch {
	case apierrors.IsNotFound(err):
		err = errDeleted
	case err != nil:
		return err
	case whyEnded(p) != nil:
		err = whyEnded(p)
	default:
		err = c.download(ctx, name, partial, e.opts.Storage)
	}
	if _, passes := errors.AsType[passingError](err); passes {
		return errors.Join(err, os.RemoveAll(partial))
	}
	if err != nil {
		if err := hostfs.WriteFile(filepath.Join(partial, failureFile), []byte(err.Error())); err != nil {
			return err
		}
	}
	// The Pod is deleted next, so from then on these are the only copy.
	if err := hostfs.SyncDir(partial); err != nil {
		return err
	}
	if err := os.Rename(partial, whole); err != nil {
		return err
	}
	return hostfs.SyncDir(dirs.Work)
}

func (c *cluster) download(ctx context.Context, name, dir string, storage int64) (err error) {
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-timeToDelete))
		defer cancel()
	}
	l := c.openLink(name, time.Minute)
	defer func() {
		if lost := l.stop(true); err != nil && lost != nil {
			err = passingError{lost} // if the Pod has ended, the next attempt will see that
		}
	}()
	session, version, err := mux.Connect(ctx, l, wire.Version, new(wire.Outbound).Handle)
	if err != nil {
		return fmt.Errorf("its agent did not answer: %w", err)
	}
	defer session.Fail(io.EOF)
	if err := wire.CheckVersion(version); err != nil { // the guest's fault, since its note allows no such version
		return err
	}
	client := &wire.Client{Session: session, Lost: session.Err}
	if err := client.Freeze(ctx); err != nil {
		return err
	}
	out := &boundedFile{room: storage + storage/4 + 64<<20} // the kubelet looks only now and then
	fetch := func(n int) (err error) {
		if out.file, err = os.Create(filepath.Join(dir, strconv.Itoa(n))); err != nil {
			return passingError{err}
		}
		err = tree.Encode(out, func(w provider.TreeWriter) error { return client.Changes(ctx, n, w) })
		if syncErr := out.file.Sync(); syncErr != nil {
			err = passingError{syncErr}
		}
		if err = errors.Join(err, out.file.Close()); err != nil {
			os.Remove(out.file.Name())
		}
		return err
	}
	// The root comes last, since it is the largest and may not be wanted.
	var failures error
	for n := 1; n < maxLayers && ctx.Err() == nil && session.Err() == nil; n++ {
		err := fetch(n)
		if errors.Is(err, fs.ErrNotExist) {
			break
		}
		failures = cmp.Or(failures, err)
	}
	return errors.Join(failures, fetch(0))
}

// A boundedFile takes so many bytes, over all the files that it is given.
type boundedFile struct {
	file *os.File
	room int64
}

func (b *boundedFile) Write(p []byte) (int, error) {
	if b.room -= int64(len(p)); b.room < 0 {
		return 0, fmt.Errorf("%w: the guest sends more than its Pod can hold", provider.ErrLimit)
	}
	n, err := b.file.Write(p)
	if err != nil {
		return n, passingError{err}
	}
	return n, nil
}

func (*engine) Salvage(_ context.Context, _ string, dirs provider.Dirs) (provider.Remains, error) {
	r := remains(filepath.Join(dirs.Work, remainsDir))
	entries, _ := os.ReadDir(string(r)) // then nothing was fetched
	if !slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return entry.Name() != failureFile }) {
		return nil, fmt.Errorf("%w (%w)", r.failure(), provider.ErrNothingLeft)
	}
	return r, nil
}

type remains string

func (remains) Close() error { return nil }

func (r remains) failure() error {
	why, _ := os.ReadFile(filepath.Join(string(r), failureFile)) // there may be none
	return fmt.Errorf("its files went with its Pod: %s", why)
}

func (r remains) Changes(_ context.Context, layers map[int]provider.TreeWriter) error {
	for n, w := range layers {
		file, err := os.Open(filepath.Join(string(r), strconv.Itoa(n)))
		if errors.Is(err, fs.ErrNotExist) {
			return r.failure()
		} else if err != nil {
			return err
		}
		if err := errors.Join(tree.Decode(file, w), file.Close()); err != nil {
			return err
		}
	}
	return nil
}
