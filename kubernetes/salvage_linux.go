package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/sandbox/sandbox/internal/hostfs"
	"github.com/sandbox/sandbox/internal/mux"
	"github.com/sandbox/sandbox/internal/tree"
	"github.com/sandbox/sandbox/internal/wire"
	"github.com/sandbox/sandbox/provider"
)

const (
	// remainsDir holds a stream of changes for each layer, and failureFile why it does not.
	remainsDir  = "remains"
	failureFile = "failure"

	maxLayers = 1024
	// timeToDelete is kept back from a reclaim's time.
	timeToDelete = 10 * time.Second
)

// fetchRemains brings a Pod's changes to this machine. It fails only if the cluster
// cannot be asked, since a guest must not be able to keep its Pod by refusing.
func (e *engine) fetchRemains(ctx context.Context, c *cluster, name string, dirs provider.Dirs) error {
	whole := filepath.Join(dirs.Work, remainsDir)
	if _, err := os.Stat(whole); err == nil {
		return nil
	}
	p, err := c.get(ctx, name)
	switch {
	case apierrors.IsNotFound(err):
		err = errDeleted
	case err != nil:
		return err
	default:
		err = whyEnded(p)
	}
	partial := whole + ".partial"
	if err == nil {
		err = errors.Join(os.RemoveAll(partial), os.Mkdir(partial, 0o700))
	}
	if err == nil {
		err = c.download(ctx, name, partial, e.opts.Storage)
	}
	if err == nil {
		return os.Rename(partial, whole)
	}
	return errors.Join(os.RemoveAll(partial), hostfs.WriteFile(filepath.Join(dirs.Work, failureFile), []byte(err.Error())))
}

func (c *cluster) download(ctx context.Context, name, dir string, storage int64) error {
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-timeToDelete))
		defer cancel()
	}
	l := c.openLink(name, time.Minute)
	defer l.stop(false) //nolint:errcheck // the calls have said what went wrong
	session, _, err := mux.Connect(ctx, l, wire.Version, new(wire.Outbound).Handle)
	if err != nil {
		return fmt.Errorf("its agent did not answer: %w", err)
	}
	defer session.Fail(io.EOF)
	client := &wire.Client{Session: session, Lost: session.Err}
	if err := client.Freeze(ctx); err != nil {
		return err
	}
	out := &boundedFile{room: 2*storage + 64<<20} // the kubelet looks only now and then
	for n := range maxLayers {
		if out.file, err = os.Create(filepath.Join(dir, strconv.Itoa(n))); err != nil {
			return err
		}
		err := tree.Encode(out, func(w provider.TreeWriter) error { return client.Changes(ctx, n, w) })
		if err = errors.Join(err, out.file.Close()); errors.Is(err, fs.ErrNotExist) && n > 0 {
			return os.Remove(out.file.Name())
		} else if err != nil {
			return err
		}
	}
	return fmt.Errorf("%w: the guest has more than %d layers", provider.ErrLimit, maxLayers)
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
	return b.file.Write(p)
}

func (*engine) Salvage(_ context.Context, _ string, dirs provider.Dirs) (provider.Remains, error) {
	dir := filepath.Join(dirs.Work, remainsDir)
	if _, err := os.Stat(dir); err != nil {
		why, _ := os.ReadFile(filepath.Join(dirs.Work, failureFile)) // there may be none
		return nil, fmt.Errorf("its files went with its Pod: %s (%w)", why, fs.ErrNotExist)
	}
	return remains(dir), nil
}

type remains string

func (remains) Close() error { return nil }

func (r remains) Changes(_ context.Context, layers map[int]provider.TreeWriter) error {
	for n, w := range layers {
		file, err := os.Open(filepath.Join(string(r), strconv.Itoa(n)))
		if err != nil {
			return err
		}
		if err := errors.Join(tree.Decode(file, w), file.Close()); err != nil {
			return err
		}
	}
	return nil
}
