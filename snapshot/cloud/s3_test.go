package cloud_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gocloud.dev/blob"
	_ "gocloud.dev/blob/s3blob"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/snapshot/cloud"
)

// startS3 runs a real server on loopback, and returns a bucket and the directory behind it.
func startS3(t *testing.T) (*blob.Bucket, string) {
	dir := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(dir, "bucket"), 0o755))
	free, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	address := free.Addr().String()
	require.NoError(t, free.Close())
	server := exec.Command(testenv.Tool(t, "rclone"), "serve", "s3", "--addr", address, "--auth-key",
		"dummy,dummy-secret", dir)
	server.Env = []string{"HOME=" + t.TempDir()}
	require.NoError(t, server.Start())
	t.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() }) // after the managers have closed
	require.Eventually(t, func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	}, time.Minute, 10*time.Millisecond)
	return openS3(t, address), dir
}

func openS3(t *testing.T, address string) *blob.Bucket {
	for name, value := range map[string]string{
		"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy-secret", "AWS_EC2_METADATA_DISABLED": "true",
		"AWS_CONFIG_FILE": os.DevNull, "AWS_SHARED_CREDENTIALS_FILE": os.DevNull, "AWS_PROFILE": "", "AWS_CA_BUNDLE": "",
	} {
		t.Setenv(name, value)
	}
	bucket, err := blob.OpenBucket(t.Context(), "s3://bucket?region=test&use_path_style=true"+
		"&request_checksum_calculation=when_required&endpoint=http://"+address)
	require.NoError(t, err)
	t.Cleanup(func() { bucket.Close() })
	return bucket
}

// errCut is of a kind that is not tried again, which would take time.
var errCut = fmt.Errorf("the line was cut: %w", fs.ErrPermission)

// A flaky remote moves only so many bundles.
type flaky struct {
	snapshot.Remote
	mu             sync.Mutex
	allowed, moved int
}

func (f *flaky) pass(name string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if strings.HasPrefix(name, "bundles/") {
		if f.moved == f.allowed {
			return errCut
		}
		f.moved++
	}
	return nil
}

func (f *flaky) Put(ctx context.Context, name string, data []byte) error {
	if err := f.pass(name); err != nil {
		return err
	}
	return f.Remote.Put(ctx, name, data)
}

func (f *flaky) Get(ctx context.Context, name string) (io.ReadCloser, error) {
	if err := f.pass(name); err != nil {
		return nil, err
	}
	return f.Remote.Get(ctx, name)
}

func TestS3(t *testing.T) {
	bucket, served := startS3(t)
	ctx, remote, source := t.Context(), cloud.Remote(bucket), t.TempDir()
	key, err := snapshot.NewKey()
	require.NoError(t, err)
	open := func(key string) *snapshot.Store {
		store, err := snapshot.Open(t.TempDir(), snapshot.Options{Key: key})
		require.NoError(t, err)
		return store
	}
	large := make([]byte, 30<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(large)
	require.NoError(t, os.WriteFile(filepath.Join(source, "telling-name"), large, 0o644))
	here, there := open(key), open(key)
	first, err := here.Save(ctx, source, snapshot.SaveOptions{Labels: map[string]string{"telling-label": ""}})
	require.NoError(t, err)

	sentFirst, err := here.Push(ctx, first, &flaky{Remote: remote, allowed: 2})
	require.ErrorIs(t, err, errCut)
	assert.ErrorIs(t, there.Pull(ctx, first, remote), snapshot.ErrNotFound, "half a snapshot is none")
	sentNext, err := here.Push(ctx, first, remote)
	require.NoError(t, err)
	assert.Greater(t, sentFirst, int64(16<<20))
	assert.InDelta(t, len(large), sentFirst+sentNext, 10_000, "nothing was sent twice")

	require.NoError(t, os.WriteFile(filepath.Join(source, "small"), []byte("new"), 0o644))
	second, err := here.Save(ctx, source, snapshot.SaveOptions{})
	require.NoError(t, err)
	sent, err := here.Push(ctx, second, remote)
	require.NoError(t, err)
	assert.Less(t, sent, int64(10_000))

	bundles, err := filepath.Glob(filepath.Join(served, "bucket", "bundles", "*", "*"))
	require.NoError(t, err)
	line := &flaky{Remote: remote, allowed: 2}
	require.ErrorIs(t, there.Pull(ctx, second, line), errCut)
	line.allowed = -1
	require.NoError(t, there.Pull(ctx, second, line))
	assert.LessOrEqual(t, line.moved, len(bundles), "nothing was fetched twice")
	out := filepath.Join(t.TempDir(), "out")
	require.NoError(t, there.Extract(ctx, second, out))
	got, err := os.ReadFile(filepath.Join(out, "telling-name"))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(large, got))

	nameOf := func(path string) string { return filepath.ToSlash(path[len(filepath.Join(served, "bucket"))+1:]) }
	require.NoError(t, errors.Join(remote.Put(ctx, "lists/stray", []byte("stray")),
		bucket.Delete(ctx, nameOf(bundles[0]))))
	for _, id := range []snapshot.ID{first, second} {
		_, err = here.Push(ctx, id, remote)
		require.NoError(t, err)
		require.NoError(t, open(key).Pull(ctx, id, remote), "what the bucket lost was sent again")
	}

	assert.ErrorIs(t, open("").Pull(ctx, second, remote), snapshot.ErrWrongKey)
	require.NoError(t, filepath.WalkDir(served, func(path string, entry fs.DirEntry, _ error) error {
		if entry.IsDir() {
			return nil
		}
		data, err := os.ReadFile(path)
		assert.False(t, bytes.Contains(data, []byte("telling-")) || bytes.Contains(data, large[1000:1032]),
			"%s is not encrypted", path)
		data[len(data)/2] ^= 1
		if err == nil && strings.Contains(path, "bundles") {
			err = remote.Put(ctx, nameOf(path), data)
		}
		return err
	}))
	assert.ErrorIs(t, open(key).Pull(ctx, first, remote), snapshot.ErrCorrupt)
}
