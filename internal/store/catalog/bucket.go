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
	// remoteFormat is the only file in a bucket that is not encrypted, so that it can be read under any key.
	remoteFormat            = "format"
	bucketFormat formatLine = "sandbox bucket"

	// maxAttempts and firstPause govern the retries of a call. The pauses double, and add up to over a second, which
	// is how long some object stores refuse a second write of a name.
	maxAttempts = 4
	firstPause  = 150 * time.Millisecond
	// stallTimeout ends an attempt that shows no progress. An upload shows none until it ends, so it also gets the
	// time that its size takes at slowUpload.
	stallTimeout = 30 * time.Second
	slowUpload   = 128 << 10 // bytes a second

	maxDownload = bundleSize + 2*objects.MaxSize

	// nameLetters are all the characters that names in a bucket are made of, sorted.
	nameLetters = "!-./0123456789_abcdefghijklmnopqrstuvwxyz"
	// longestDividedPrefix stops listAll from dividing a listing that never gets shorter.
	longestDividedPrefix = 200
)

// Remote has the methods of snapshot.Remote, which documents them.
type Remote interface {
	Get(ctx context.Context, name string) (io.ReadCloser, error)
	Put(ctx context.Context, name string, data []byte) error
	List(ctx context.Context, prefix string) ([]string, error)
	Delete(ctx context.Context, name string) error
}

// A bucket wraps a Remote. It retries calls that fail or stall, and its upload and download methods encrypt and
// decrypt with the catalog's master key.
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

// A remoteCall is one attempt at a request. Its context ends when watchdog fires, which the call may postpone.
type remoteCall func(ctx context.Context, watchdog *time.Timer) error

// withRetries repeats call until it succeeds, fails in a way that is final, or has had maxAttempts.
func withRetries(ctx context.Context, call remoteCall) error {
	for n := 0; ; n++ {
		err := attemptOnce(ctx, call)
		if err == nil || isFinal(err) || n == maxAttempts-1 || errors.Is(err, ctx.Err()) {
			return err
		}
		if pause := firstPause << n; !wake.Sleep(ctx, pause+rand.N(pause/2)) {
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		}
	}
}

// attemptOnce runs call under a watchdog, and returns errStalled if the watchdog ended it.
func attemptOnce(ctx context.Context, call remoteCall) error {
	attempt, cancel := context.WithCancel(ctx)
	defer cancel()
	watchdog := time.AfterFunc(stallTimeout, cancel)
	err := call(attempt, watchdog)
	watchdog.Stop()
	if err != nil && attempt.Err() != nil && ctx.Err() == nil {
		return errStalled
	}
	return err
}

// list returns the names that start with prefix, sorted.
func (b bucket) list(ctx context.Context, prefix string) (names []string, _ error) {
	err := withRetries(ctx, func(ctx context.Context, _ *time.Timer) (err error) {
		names, err = b.remote.List(ctx, prefix)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("list the remote store: %w", err)
	}
	slices.Sort(names)
	return names, nil
}

// listAll is like list. If the listing is too long for the remote, listAll divides it by the names' next letter.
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

// delete removes name from the bucket. It succeeds if there is no such name.
func (b bucket) delete(ctx context.Context, name string) error {
	return withRetries(ctx, func(ctx context.Context, _ *time.Timer) error { return b.remote.Delete(ctx, name) })
}

// write stores data under name, without encrypting it.
func (b bucket) write(ctx context.Context, name string, data []byte) error {
	extra := time.Duration(len(data)/slowUpload) * time.Second
	err := withRetries(ctx, func(ctx context.Context, watchdog *time.Timer) error {
		watchdog.Reset(stallTimeout + extra)
		extra *= 2 // the connection may be even slower
		return b.remote.Put(ctx, name, data)
	})
	if err != nil {
		return fmt.Errorf("send %s: %w", name, err)
	}
	return nil
}

// A decoder turns the body of a download into its result.
type decoder func(body io.Reader) ([]byte, error)

// read fetches name, and returns what decode makes of it.
func (b bucket) read(ctx context.Context, name string, decode decoder) (data []byte, _ error) {
	err := withRetries(ctx, func(ctx context.Context, watchdog *time.Timer) error {
		r, err := b.remote.Get(ctx, name)
		if err != nil {
			return err
		}
		defer r.Close()
		body := &watchedBody{Reader: r, watchdog: watchdog}
		data, err = decode(body)
		if body.failure != nil {
			return body.failure
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("fetch %.80q: %w", name, err)
	}
	return data, nil
}

// A watchedBody is the body of a download. It postpones the watchdog while data arrives, and bounds the size. It
// keeps a failure of the connection, which a decoder would report as damaged data.
type watchedBody struct {
	io.Reader
	watchdog *time.Timer
	size     int64
	failure  error
}

func (b *watchedBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if n > 0 {
		b.watchdog.Reset(stallTimeout)
	}
	b.size += int64(n)
	if b.size > maxDownload {
		err = fmt.Errorf("%w: the file is larger than %d MiB", provider.ErrLimit, maxDownload>>20)
	}
	if err != nil && err != io.EOF { //nolint:errorlint // a wrapped EOF is a connection that was cut
		b.failure = err
	}
	return n, err
}

// upload encrypts plain, and stores it under name.
func (b bucket) upload(ctx context.Context, name string, plain []byte) error {
	sealed, err := b.catalog.encrypt(plain)
	if err != nil {
		return err
	}
	return b.write(ctx, name, sealed)
}

// download fetches name, and decrypts it.
func (b bucket) download(ctx context.Context, name string) ([]byte, error) {
	master, err := b.catalog.masterKey()
	if err != nil {
		return nil, err
	}
	return b.read(ctx, name, func(r io.Reader) ([]byte, error) { return decrypt(r, master) })
}

// checkFormat returns the version of the bucket's format, or zero for a bucket without one. It refuses a format of a
// later release.
func (b bucket) checkFormat(ctx context.Context) (version int, _ error) {
	line, err := b.read(ctx, remoteFormat, func(r io.Reader) ([]byte, error) {
		return io.ReadAll(io.LimitReader(r, 256))
	})
	if err != nil {
		return 0, ignoreAbsent(err)
	}
	err = bucketFormat.check("the remote store's file \"format\"", string(line), upgradedBucketVersion)
	return bucketFormat.version(string(line)), err
}

// prepareToWrite checks the bucket's format, and writes the format file if the bucket is new.
func (b bucket) prepareToWrite(ctx context.Context) error {
	if version, err := b.checkFormat(ctx); version != 0 || err != nil {
		return err
	}
	return b.write(ctx, remoteFormat, bucketFormat.with(bucketVersion))
}
