package catalog

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"filippo.io/age"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

// A fakeRemote is in memory, and counts its calls.
type fakeRemote struct {
	// before, if set, may fail or stall a call. body, if set, may spoil a download.
	before func(ctx context.Context, op, name string) error
	body   func(context.Context, io.Reader) io.Reader

	mu         sync.Mutex
	files      map[string][]byte
	calls      []string
	listed     int
	emptyLists int
}

func newRemote() *fakeRemote { return &fakeRemote{files: map[string][]byte{}} }

func (r *fakeRemote) call(ctx context.Context, op, name string, work func() error) (err error) {
	if r.before != nil {
		err = r.before(ctx, op, name)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.calls = append(r.calls, op+" "+name)
	if err != nil {
		return err
	}
	return work()
}

func (r *fakeRemote) Get(ctx context.Context, name string) (body io.ReadCloser, err error) {
	err = r.call(ctx, "get", name, func() error {
		if r.files[name] == nil {
			return fs.ErrNotExist
		}
		body = io.NopCloser(bytes.NewReader(r.files[name]))
		if r.body != nil {
			body = io.NopCloser(r.body(ctx, body))
		}
		return nil
	})
	return body, err
}

func (r *fakeRemote) Put(ctx context.Context, name string, data []byte) error {
	return r.call(ctx, "put", name, func() error { r.files[name] = data; return nil })
}

func (r *fakeRemote) Delete(ctx context.Context, name string) error {
	return r.call(ctx, "delete", name, func() error { delete(r.files, name); return nil })
}

func (r *fakeRemote) List(ctx context.Context, prefix string) (names []string, err error) {
	err = r.call(ctx, "list", prefix, func() error {
		r.emptyLists--
		if r.emptyLists < 0 {
			names = r.under(prefix)
		}
		r.listed += len(names)
		return nil
	})
	return names, err
}

// spoilLists makes the next n listings empty, and returns how many such were still to come.
func (r *fakeRemote) spoilLists(n int) (left int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	left, r.emptyLists = r.emptyLists, n
	return left
}

func (r *fakeRemote) under(prefix string) (names []string) {
	for name := range r.files {
		if strings.HasPrefix(name, prefix) {
			names = append(names, name)
		}
	}
	return names
}

func (r *fakeRemote) count(prefix string) (n int) {
	for _, call := range r.calls {
		if strings.HasPrefix(call, prefix) {
			n++
		}
	}
	return n
}

var sharedKey, _ = age.GenerateX25519Identity()

func newCatalog(t *testing.T) *Catalog {
	c, err := New(t.TempDir(), Options{Key: sharedKey.String()})
	require.NoError(t, err)
	return c
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func stall(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestACallThatFailsOrStallsIsMadeAgain(t *testing.T) {
	for name, fault := range map[string]func(context.Context) error{
		"it is cut": func(context.Context) error { return fmt.Errorf("reset: %w", io.EOF) },
		"it stalls": stall,
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, remote, failed := t.Context(), newRemote(), map[string]bool{}
				once := func(ctx context.Context, op, _ string) error {
					if failed[op] {
						return nil
					}
					failed[op] = true
					return fault(ctx)
				}
				remote.before, remote.body = once, func(ctx context.Context, r io.Reader) io.Reader {
					if failed["body"] {
						return r
					}
					failing := readerFunc(func([]byte) (int, error) { return 0, once(ctx, "body", "") })
					return io.MultiReader(io.LimitReader(r, 300), failing)
				}
				b, plain := bucket{remote, newCatalog(t)}, make([]byte, 1000)
				require.NoError(t, b.upload(ctx, "name", plain))
				got, err := b.download(ctx, "name")
				require.NoError(t, err)
				names, err := b.list(ctx, "")
				require.NoError(t, errors.Join(err, b.delete(ctx, "name")))
				assert.Equal(t, []any{plain, []string{"name"}, 5}, []any{got, names, len(failed)})
				assert.Empty(t, remote.files)
			})
		})
	}
}

func TestAttemptsComeToAnEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, remote := t.Context(), newRemote()
		b := bucket{remote, newCatalog(t)}
		require.NoError(t, b.upload(ctx, "slow", make([]byte, 1000)))
		remote.body = func(ctx context.Context, r io.Reader) io.Reader {
			return readerFunc(func(p []byte) (int, error) {
				time.Sleep(stallTimeout / 2)
				if ctx.Err() != nil {
					return 0, ctx.Err()
				}
				return iotest.OneByteReader(r).Read(p)
			})
		}
		_, err := b.download(ctx, "slow")
		require.NoError(t, err, "slow is not stalled")

		remote.body = func(context.Context, io.Reader) io.Reader {
			return readerFunc(func(p []byte) (int, error) { return len(p), nil })
		}
		_, err = b.read(ctx, "slow", func(r io.Reader) ([]byte, error) {
			_, err := io.Copy(io.Discard, r)
			return nil, err
		})
		assert.ErrorIs(t, err, provider.ErrLimit)

		remote.calls, remote.before = nil, func(context.Context, string, string) error { return fs.ErrPermission }
		assert.ErrorIs(t, b.upload(ctx, "name", nil), fs.ErrPermission)
		assert.Len(t, remote.calls, 1)

		remote.before = func(ctx context.Context, _, _ string) error { return stall(ctx) }
		began := time.Now()
		_, err = b.list(ctx, "")
		assert.ErrorIs(t, err, errStalled)
		assert.WithinDuration(t, began.Add(2*time.Minute), time.Now(), 2*time.Second)
		short, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		assert.ErrorIs(t, b.delete(short, "name"), context.DeadlineExceeded)
	})
}

func hold(t *testing.T, c *Catalog, remote Remote, onLost func(*NameLock, error)) (*NameLock, error) {
	claim, err := c.Take(Volume, "data")
	require.NoError(t, err)
	sharing := Sharing{Remote: remote, Namespace: "default", LeaseTime: 3 * time.Minute, OnLost: onLost}
	return claim, c.Share(t.Context(), claim, sharing, true)
}

func TestAListingThatIsWrongIsNoTakeover(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		remote := newRemote()
		claim, err := hold(t, newCatalog(t), remote, func(_ *NameLock, err error) { t.Error(err) })
		require.NoError(t, err)
		defer claim.Release()
		remote.spoilLists(3)
		time.Sleep(10 * time.Minute)
		synctest.Wait()
		assert.Negative(t, remote.spoilLists(1), "renewals went on")
		_, err = claim.lease.publish(t.Context(), nil)
		assert.NoError(t, err)
	})
}

func TestANameIsLetGoWhereItsLeaseMayBeWrittenOnceASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		remote, written := newRemote(), map[string]time.Time{}
		remote.before = func(_ context.Context, op, name string) error {
			if op == "put" && time.Since(written[name]) < time.Second {
				return errors.New("too many requests")
			} else if op == "put" {
				written[name] = time.Now()
			}
			return nil
		}
		for range 2 {
			claim, err := hold(t, newCatalog(t), remote, nil)
			require.NoError(t, err)
			_, err = claim.lease.publish(t.Context(), nil)
			require.NoError(t, err)
			claim.Release()
		}
	})
}
