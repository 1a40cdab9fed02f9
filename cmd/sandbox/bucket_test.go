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
