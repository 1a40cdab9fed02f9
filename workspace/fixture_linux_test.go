package workspace_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/gittest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
)

// files describe a tree. A text that starts with one of these is a link or a program.
type files map[string]string

const (
	link    = "link to "
	program = "program "
)

// A fixture is a checkout, a store, and a directory that stands in for a guest's copy.
type fixture struct {
	*testing.T
	store *snapshot.Store
	// scratch holds them all.
	scratch, host, guest string
	home                 string
	ws                   *workspace.Workspace
}

func newFixture(t *testing.T) *fixture {
	scratch := testenv.TempDir(t)
	store, err := snapshot.Open(filepath.Join(scratch, "store"), snapshot.Options{})
	require.NoError(t, err)
	f := &fixture{T: t, store: store, scratch: scratch, home: gittest.Isolate(t)}
	f.host = f.newDir(nil)
	f.write(f.home,
		files{".gitconfig": "[user]\nname = Tester\nemail = tester@example.test\n[protocol \"file\"]\nallow = always\n"})
	return f
}

// started is a fixture whose guest has a copy of a plain folder.
func started(t *testing.T, tree files) *fixture {
	f := newFixture(t)
	f.write(f.host, tree)
	f.capture(workspace.Options{})
	return f
}

func (f *fixture) newDir(tree files) string {
	dir, err := os.MkdirTemp(f.scratch, "dir")
	require.NoError(f, err)
	f.write(dir, tree)
	return dir
}

func (f *fixture) write(dir string, tree files) {
	for name, text := range tree {
		path := filepath.Join(dir, name)
		require.NoError(f, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(f, os.RemoveAll(path))
		if target, ok := strings.CutPrefix(text, link); ok {
			require.NoError(f, os.Symlink(target, path))
		} else if text, ok := strings.CutPrefix(text, program); ok {
			require.NoError(f, os.WriteFile(path, []byte(text), 0o755))
		} else {
			require.NoError(f, os.WriteFile(path, []byte(text), 0o644))
		}
	}
}

// read is the reverse of write. It passes over the .git at the top, and lists an empty directory with a final slash.
func (f *fixture) read(dir string) files {
	tree := files{}
	require.NoError(f, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		name := strings.TrimPrefix(path, dir+"/")
		switch {
		case err != nil, path == dir, name == ".git" && !entry.IsDir():
			return err
		case name == ".git":
			return fs.SkipDir
		case entry.IsDir():
			if inside, err := os.ReadDir(path); err != nil || len(inside) > 0 {
				return err
			}
			tree[name+"/"] = ""
			return nil
		case entry.Type() == fs.ModeSymlink:
			target, err := os.Readlink(path)
			tree[name] = link + target
			return err
		}
		info, infoErr := entry.Info()
		text, err := os.ReadFile(path)
		tree[name] = string(text)
		if infoErr == nil && info.Mode()&0o100 != 0 {
			tree[name] = program + string(text)
		}
		return errors.Join(infoErr, err)
	}))
	return tree
}

func (f *fixture) sh(dir, script string) string {
	f.Helper()
	return gittest.Shell(f, dir, script)
}

func (f *fixture) commit(dir string, tree files) {
	f.write(dir, tree)
	f.sh(dir, "git init -q -b main; git add -A; git commit -qm files")
}

func (f *fixture) capture(opts workspace.Options) {
	var err error
	if opts.UID == 0 {
		opts.UID, opts.GID = os.Getuid(), os.Getgid()
	}
	f.ws, err = workspace.Capture(f.Context(), f.store, f.host, opts)
	require.NoError(f, err)
	f.guest = filepath.Join(f.newDir(nil), "workspace")
	require.NoError(f, f.store.Extract(f.Context(), f.ws.Snapshot(), f.guest))
}

func (f *fixture) after() snapshot.ID {
	id, err := f.store.Save(f.Context(), f.guest, snapshot.SaveOptions{})
	require.NoError(f, err)
	return id
}

func (f *fixture) changesThrough(gate workspace.Gate) *workspace.Changes {
	changes, err := f.ws.Changes(f.Context(), f.after(), gate)
	require.NoError(f, err)
	return changes
}

func (f *fixture) changes() *workspace.Changes { return f.changesThrough(workspace.Gate{}) }

func (f *fixture) patch(changes *workspace.Changes, r workspace.Review) string {
	var patch strings.Builder
	require.NoError(f, changes.WritePatch(f.Context(), &patch, r))
	return patch.String()
}

func (f *fixture) gitApply(dir, patch string) {
	f.write(f.scratch, files{"changes.patch": patch})
	f.sh(dir, fmt.Sprintf("git apply --allow-empty --whitespace=nowarn '%s/changes.patch'", f.scratch))
}

func (f *fixture) leftOut() map[string]workspace.Reason {
	reasons := map[string]workspace.Reason{}
	for _, left := range f.ws.LeftOut() {
		reasons[left.Path] = left.Reason
	}
	return reasons
}

// requireClean has git check the copy by its index, and then by the files' contents.
func (f *fixture) requireClean() {
	f.Helper()
	require.Empty(f, f.sh(f.guest, "git status --porcelain 2>&1"))
	require.Empty(f,
		f.sh(f.guest, "find . -path ./.git -prune -o -exec touch -h -d 2020-02-02 {} +; git status --porcelain 2>&1"))
	f.sh(f.guest, "git fsck --no-dangling")
	require.Empty(f, f.changes().Files())
}

func summary(changes *workspace.Changes) (lines []string) {
	for _, file := range changes.Files() {
		lines = append(lines, strings.Join(strings.Fields(fmt.Sprint(file.Op, " ", file.OldPath, " ", file.Path)), " "))
	}
	return lines
}

// named returns the paths that an error gives a reason for.
func named(t *testing.T, err, reason error) (paths []string) {
	t.Helper()
	var all *workspace.Error
	require.ErrorAs(t, err, &all)
	for _, file := range all.Files {
		if errors.Is(file, reason) {
			paths = append(paths, file.Path)
		}
	}
	return paths
}
