package kubernetes

import (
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
	// remainsDir is the directory, in a sandbox's work directory, that holds what was fetched from its Pod: a file of
	// changes for each layer that arrived whole, named by the layer's number.
	remainsDir = "remains"
	// failureFile, in remainsDir, says why the other layers did not arrive.
	failureFile = "failure"

	// maxLayers bounds the layers that a hostile guest can claim to have.
	maxLayers = 1024
	// deletionReserve is the part of a reclaim's time that is kept for deleting the Pod.
	deletionReserve = 10 * time.Second
)

// A retryableError is a failure of a download that is not the guest's fault, so the Pod is kept for another attempt.
type retryableError struct{ error }

func (r retryableError) Unwrap() error { return r.error }

// fetchRemains copies the changes in a Pod to remainsDir, unless that exists. If the guest is at fault for a failure,
// its files are given up and fetchRemains returns nil, so that a hostile guest cannot keep its Pod alive by refusing.
func (e *engine) fetchRemains(ctx context.Context, c *cluster, name string, dirs provider.Dirs) error {
	finished := filepath.Join(dirs.Work, remainsDir)
	if _, err := os.Stat(finished); err == nil {
		return nil
	}
	partial := finished + ".partial"
	if err := os.RemoveAll(partial); err != nil {
		return err
	}
	if err := os.Mkdir(partial, 0o700); err != nil {
		return err
	}
	var failure error // why some or all of the files are lost
	p, err := c.get(ctx, name)
	switch {
	case apierrors.IsNotFound(err):
		failure = errDeleted
	case err != nil:
		return err
	case whyEnded(p) != nil:
		failure = whyEnded(p)
	default:
		failure = c.download(ctx, name, partial, e.opts.Storage)
	}
	if _, isRetryable := errors.AsType[retryableError](failure); isRetryable {
		return errors.Join(failure, os.RemoveAll(partial))
	}
	if failure != nil {
		if err := hostfs.WriteFile(filepath.Join(partial, failureFile), []byte(failure.Error())); err != nil {
			return err
		}
	}
	// The Pod is deleted next, and from then on these files are the only copy.
	if err := hostfs.SyncDir(partial); err != nil {
		return err
	}
	if err := os.Rename(partial, finished); err != nil {
		return err
	}
	return hostfs.SyncDir(dirs.Work)
}

// download connects to the agent of a running Pod, freezes the guest, and writes the changes in each layer into dir.
// storage is how many bytes the Pod may hold.
func (c *cluster) download(ctx context.Context, name, dir string, storage int64) (err error) {
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-deletionReserve))
		defer cancel()
	}
	l := c.openLink(name, time.Minute)
	defer func() {
		linkErr := l.stop(true)
		if err != nil && linkErr != nil {
			err = retryableError{linkErr} // if the Pod has ended, the next attempt will see that
		}
	}()
	session, version, err := mux.Connect(ctx, l, wire.Version, new(wire.Outbound).Handle)
	if err != nil {
		return fmt.Errorf("the Pod's agent did not answer: %w", err)
	}
	defer session.Fail(io.EOF)
	// A later version is the guest's fault, since parseRecord has checked what the Pod was started with.
	if err := wire.CheckVersion(version); err != nil {
		return err
	}
	client := &wire.Client{Session: session, Lost: session.Err}
	if err := client.Freeze(ctx); err != nil {
		return err
	}
	// A Pod can hold somewhat more than its limit, since the kubelet checks only now and then.
	out := &boundedWriter{room: storage + storage/4 + 64<<20}
	var failures []error
	for n := 1; n < maxLayers && ctx.Err() == nil && session.Err() == nil; n++ {
		err := downloadLayer(ctx, client, n, dir, out)
		if errors.Is(err, fs.ErrNotExist) {
			break
		}
		// A guest can fail every layer, so only the first failure is kept, and any that is worth another try.
		if _, isRetryable := errors.AsType[retryableError](err); isRetryable || err != nil && len(failures) == 0 {
			failures = append(failures, err)
		}
	}
	// The root comes last, since it is the largest and may not be wanted.
	failures = append(failures, downloadLayer(ctx, client, 0, dir, out))
	return errors.Join(failures...)
}

// downloadLayer writes the changes in layer n to a new file in dir, through out. After a failure there is no file.
func downloadLayer(ctx context.Context, client *wire.Client, n int, dir string, out *boundedWriter) error {
	file, err := os.Create(filepath.Join(dir, strconv.Itoa(n)))
	if err != nil {
		return retryableError{err}
	}
	out.file = file
	err = tree.Encode(out, func(w provider.TreeWriter) error { return client.Changes(ctx, n, w) })
	if syncErr := file.Sync(); syncErr != nil {
		err = retryableError{syncErr}
	}
	closeErr := file.Close()
	if err != nil || closeErr != nil {
		os.Remove(file.Name())
	}
	return errors.Join(err, closeErr)
}

// A boundedWriter writes to file, and accepts room bytes in all, over all the files that it is given.
type boundedWriter struct {
	file *os.File
	room int64
}

func (b *boundedWriter) Write(p []byte) (int, error) {
	b.room -= int64(len(p))
	if b.room < 0 {
		return 0, fmt.Errorf("%w: the guest sends more than its Pod can hold", provider.ErrLimit)
	}
	n, err := b.file.Write(p)
	if err != nil {
		return n, retryableError{err}
	}
	return n, nil
}

// Salvage gives access to the changes that Reclaim has fetched.
func (*engine) Salvage(_ context.Context, _ string, dirs provider.Dirs) (provider.Remains, error) {
	r := remains(filepath.Join(dirs.Work, remainsDir))
	entries, _ := os.ReadDir(string(r)) // a missing directory means that nothing was fetched
	if !slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return entry.Name() != failureFile }) {
		return nil, fmt.Errorf("%w: %w", provider.ErrNothingLeft, r.failure())
	}
	return r, nil
}

// remains is the path of a remainsDir. It implements [provider.Remains].
type remains string

func (remains) Close() error { return nil }

// failure returns the error for a layer that was not fetched.
func (r remains) failure() error {
	why, _ := os.ReadFile(filepath.Join(string(r), failureFile)) // there may be none
	return fmt.Errorf("the sandbox's files went with its Pod: %s", why)
}

// Changes writes the fetched changes of each of the given layers.
func (r remains) Changes(_ context.Context, layers map[int]provider.TreeWriter) error {
	for n, w := range layers {
		err := tree.DecodeFile(filepath.Join(string(r), strconv.Itoa(n)), w)
		if errors.Is(err, fs.ErrNotExist) {
			return r.failure()
		}
		if err != nil {
			return err
		}
	}
	return nil
}
