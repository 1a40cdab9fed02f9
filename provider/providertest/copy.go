package providertest

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

var copyCases = []testCase{
	newCase("ATreeComesBackTheSame", copyTree),
	newCase("SingleFiles", copyFiles),
	newCase("NothingIsWrittenThroughALink", copyOutThroughLink),
}

// describeTree maps each entry under the host directory dir to its mode, and its contents or link target.
func (e *env) describeTree(dir string) map[string]string {
	tree := map[string]string{}
	require.NoError(e, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		info, err := entry.Info()
		require.NoError(e, err)
		tree[name] = info.Mode().String()
		if target, err := os.Readlink(filepath.Join(dir, name)); err == nil {
			tree[name] += " -> " + target
		} else if info.Mode().IsRegular() {
			tree[name] += fmt.Sprintf(" %d %q", info.ModTime().Unix(), readText(e, filepath.Join(dir, name)))
		}
		return nil
	}))
	return tree
}

// copyTree checks that a tree that is copied in and out again is unchanged.
func copyTree(e *env) {
	from := testenv.TempDir(e)
	back := testenv.TempDir(e)
	root, err := os.OpenRoot(from)
	require.NoError(e, err)
	defer root.Close()
	for _, err := range []error{
		root.MkdirAll("src/empty", 0o755), root.WriteFile("src/run.sh", []byte("#!/bin/sh\r\n"), 0o755),
		root.WriteFile("caf\xe9", []byte{0, 0xff}, 0o600), root.Link("src/run.sh", "twin"),
		root.Symlink("src", "dir-link"), root.Symlink("nowhere", "dangling"), root.Symlink("self", "self"),
		root.Symlink("/etc/passwd", "absolute"),
		root.Mkdir("sealed", 0o755), root.WriteFile("sealed/file", nil, 0o444), root.Chmod("sealed", 0o555),
	} {
		require.NoError(e, err)
	}
	b := e.createDefault()
	require.NoError(e, b.files.CopyIn(e.ctx, from, "/new/tree"))
	assert.Len(e, b.listNames("/new/tree"), 8)
	assert.Equal(e, "self", b.lstat("/new/tree/self").LinkTarget)
	require.NoError(e, b.files.CopyOut(e.ctx, "/new/tree", back))
	assert.Equal(e, e.describeTree(from), e.describeTree(back))
}

// copyFiles checks copies of single files, and that the setuid bit does not reach the host.
func copyFiles(e *env) {
	dir := e.TempDir()
	b := e.createDefault()
	require.NoError(e, os.WriteFile(filepath.Join(dir, "in"), []byte("text"), 0o755))
	require.NoError(e, b.files.CopyIn(e.ctx, filepath.Join(dir, "in"), "/d/file"))
	require.NoError(e, b.files.Chmod(e.ctx, "/d/file", fs.ModeSetuid|0o777))

	require.NoError(e, b.files.CopyOut(e.ctx, "/d/file", filepath.Join(dir, "file")))
	require.NoError(e, b.files.CopyOut(e.ctx, "/d", filepath.Join(dir, "tree")))
	for _, name := range []string{"file", "tree/file"} {
		assert.Regexp(e, `^-rwxr-xr-x \d+ "text"$`, e.describeTree(dir)[name], "setuid stays in the guest")
	}
	assert.ErrorIs(e, b.files.CopyOut(e.ctx, "/missing", filepath.Join(dir, "never")), fs.ErrNotExist)
	assert.NoFileExists(e, filepath.Join(dir, "never"))
}

// copyOutThroughLink checks that CopyOut does not write through a link that an earlier CopyOut created.
func copyOutThroughLink(e *env) {
	top := e.TempDir()
	b := e.createDefault()
	out := filepath.Join(top, "out")
	outside := filepath.Join(top, "outside")
	require.NoError(e, os.Mkdir(outside, 0o755))
	require.NoError(e, b.files.Mkdir(e.ctx, "/first", 0))
	require.NoError(e, b.files.Symlink(e.ctx, "../outside", "/first/d"))
	require.NoError(e, b.files.CopyOut(e.ctx, "/first", out))

	b.write("/second/d/planted", "x")
	assert.Error(e, b.files.CopyOut(e.ctx, "/second", out))
	assert.Error(e, b.files.CopyOut(e.ctx, "/second/d", filepath.Join(out, "d")+"/"))
	assert.Error(e, b.files.CopyOut(e.ctx, "/second/d/planted", filepath.Join(out, "d")))
	assert.Empty(e, e.describeTree(outside))
}
