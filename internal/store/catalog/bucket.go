package catalog

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

const (
	// remoteFormat is all that is not encrypted, so that it reads the same under any key.
	remoteFormat            = "format"
	bucketFormat formatLine = "sandbox bucket"

	// The pauses come to over a second, which is how long some stores refuse a second write of a name.
	attempts   = 4
	firstPause = 150 * time.Millisecond
	// maxSilence ends an attempt. A write shows no progress, so it has more time for its size.
	maxSilence = 30 * time.Second
	slowUpload = 128 << 10 // bytes a second

	maxDownload = bundleSize + 2*objects.MaxSize

	// nameLetters are all that the names in a bucket are made of, in order.
	nameLetters = "!-./0123456789_abcdefghijklmnopqrstuvwxyz"
	// longestDividedPrefix ends the division of a listing that never gets shorter.
	longestDividedPrefix = 200
)

// Remote is snapshot.Remote.
type Remote interface {
	Get(ctx context.Context, name string) (io.ReadCloser, error)
	Put(ctx context.Context, name string, data []byte) error
	List(ctx context.Context, prefix string) ([]string, error)
	Delete(ctx context.Context, name string) error
}

// A bucket is a remote whose contents are encrypted, and whose calls are repeated if they fail or stall.
type bucket struct {
	remote  Remote
	catalog *Catalog
}

var errStalled = errors.New("the remote store stopped answering")

// isFinal reports whether another attempt would fail in the same way.
func isFinal(err error) bool {
	final := []error{fs.ErrNotExist, fs.ErrPermission, objects.ErrCorrupt, ErrWrongKey, provider.ErrLimit}
	return slices.ContainsFunc(final, func(kind error) bool { return errors.Is(err, kind) })
}

// insist gives call a timer that ends the attempt, and that call may put off.
func insist(ctx context.Context, call func(context.Context, *time.Timer) error) error {
	for n := 0; ; n++ {
		attempt, cancel := context.WithCancel(ctx)
		watchdog := time.AfterFunc(maxSilence, cancel)
		err := call(attempt, watchdog)
		if watchdog.Stop(); err != nil && attempt.Err() != nil && ctx.Err() == nil {
			err = errStalled
		}
		if cancel(); err == nil || isFinal(err) || n == attempts-1 || errors.Is(err, ctx.Err()) {
			return err
		}
		if pause := firstPause << n; !wake.After(ctx, pause+rand.N(pause/2)) {
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		}
	}
}

func (b bucket) list(ctx context.Context, prefix string) (names []string, _ error) {
	err := insist(ctx, func(ctx context.Context, _ *time.Timer) (err error) {
		names, err = b.remote.List(ctx, prefix)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("list the remote store: %w", err)
	}
	slices.Sort(names)
	return names, nil
}

// listAll is like list, but divides a listing that is too long for the remote by the next letter of the names.
func (b bucket) listAll(ctx context.Context, prefix string) ([]string, error) {
	names, err := b.list(ctx, prefix)
	if !errors.Is(err, provider.ErrLimit) || len(prefix) >= longestDividedPrefix {
		return names, err
	}
	names = nil
	for _, letter := range nameLetters {
		part, err := b.listAll(ctx, prefix+string(letter))
		if err != nil {
			return nil, err
		}
		names = append(names, part...)
	}
	return names, nil
}

func (b bucket) delete(ctx context.Context, name string) error {
	return insist(ctx, func(ctx context.Context, _ *time.Timer) error { return b.remote.Delete(ctx, name) })
}

func (b bucket) write(ctx context.Context, name string, data []byte) error {
	extra := time.Duration(len(data)/slowUpload) * time.Second
	err := insist(ctx, func(ctx context.Context, watchdog *time.Timer) error {
		watchdog.Reset(maxSilence + extra)
		extra *= 2 // the line may be slower yet
		return b.remote.Put(ctx, name, data)
	})
	if err != nil {
		return fmt.Errorf("send %s: %w", name, err)
	}
	return nil
}

func (b bucket) read(ctx context.Context, name string, decode func(io.Reader) ([]byte, error)) (data []byte, _ error) {
	err := insist(ctx, func(ctx context.Context, watchdog *time.Timer) error {
		r, err := b.remote.Get(ctx, name)
		if err != nil {
			return err
		}
		defer r.Close()
		body := &watchedBody{Reader: r, watchdog: watchdog}
		if data, err = decode(body); body.failure != nil {
			return body.failure
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("fetch %.80q: %w", name, err)
	}
	return data, nil
}

// A watchedBody keeps a failure of the line, which a decoder would take for damage.
type watchedBody struct {
	io.Reader
	watchdog *time.Timer
	size     int64
	failure  error
}

func (b *watchedBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if n > 0 {
		b.watchdog.Reset(maxSilence)
	}
	if b.size += int64(n); b.size > maxDownload {
		err = fmt.Errorf("%w: it is larger than %d MiB", provider.ErrLimit, maxDownload>>20)
	}
	if err != nil && err != io.EOF { //nolint:errorlint // a wrapped one is a line that was cut
		b.failure = err
	}
	return n, err
}

func (b bucket) upload(ctx context.Context, name string, plain []byte) error {
	sealed, err := b.catalog.encrypt(plain)
	if err != nil {
		return err
	}
	return b.write(ctx, name, sealed)
}

func (b bucket) download(ctx context.Context, name string) ([]byte, error) {
	master, err := b.catalog.masterKey()
	if err != nil {
		return nil, err
	}
	return b.read(ctx, name, func(r io.Reader) ([]byte, error) { return decrypt(r, master) })
}

// checkFormat refuses a bucket that a later release has laid out. The version of one that is not marked is zero.
func (b bucket) checkFormat(ctx context.Context) (version int, _ error) {
	line, err := b.read(ctx, remoteFormat, func(r io.Reader) ([]byte, error) { return io.ReadAll(io.LimitReader(r, 256)) })
	if err != nil {
		return 0, ignoreAbsent(err)
	}
	err = bucketFormat.check("the remote store's file \"format\"", string(line), upgradedBucketVersion)
	return bucketFormat.version(string(line)), err
}

// claim is checkFormat for a writer, which marks a new bucket.
func (b bucket) claim(ctx context.Context) error {
	if version, err := b.checkFormat(ctx); version != 0 || err != nil {
		return err
	}
	return b.write(ctx, remoteFormat, bucketFormat.with(bucketVersion))
}
