//go:build linux

package main

import (
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestADirectoryBucketMayBeOnAnotherFilesystem(t *testing.T) {
	u, bucket := newUser(t), t.TempDir()
	u.env = append(u.env, "TMPDIR="+u.memoryDir)
	id := strings.TrimSpace(u.succeed("snapshot", "save", "testdata"))
	u.succeed("snapshot", "push", id, "file://"+bucket)
	u.succeed("snapshot", "rm", id)
	u.succeed("snapshot", "pull", id, "file://"+bucket)
	require.NoError(t, fs.WalkDir(os.DirFS(bucket), ".", func(path string, _ fs.DirEntry, err error) error {
		assert.NotContains(t, path, ".attrs")
		return err
	}))
	assert.Contains(t, u.run("snapshot", "export", id, "one", "-o", "other").stderr, "name the file once")
}

func TestASnapshotIsRemovedFromABucketAndFreed(t *testing.T) {
	u, dir := newUser(t), t.TempDir()
	bucket := "file://" + dir
	files := func() (names []string) {
		require.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				names = append(names, path)
			}
			return err
		}))
		return names
	}
	id := strings.TrimSpace(u.succeed("snapshot", "save", "testdata"))
	u.succeed("snapshot", "push", id, bucket)
	assert.NotContains(t, u.succeed("gc", bucket), "bundles")
	u.succeed("snapshot", "rm-remote", id[:8], bucket)
	assert.Contains(t, u.run("snapshot", "rm-remote", id, bucket).stderr, "not found in the remote store")
	assert.Contains(t, u.succeed("gc", bucket), "1 bundles deleted")
	assert.Equal(t, []string{"format"}, files())
	assert.Contains(t, u.run("gc", "--upgrade-bucket").stderr, "name a bucket")

	u.env = append(u.env, "SANDBOX_REMOTE="+bucket)
	u.succeed("snapshot", "push", id)
	u.succeed("snapshot", "rm-remote", id)
	assert.Contains(t, u.succeed("gc"), "1 bundles deleted")
}
