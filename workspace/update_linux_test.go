package workspace_test

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/workspace"
)

type guestFiles struct{ fileops.Files }

func (guestFiles) Watch(context.Context, string, bool) (provider.Watcher, error) {
	return nil, errors.ErrUnsupported
}

// Write fails for a file with the name "full".
func (g guestFiles) Write(ctx context.Context, name string, r io.Reader, mode fs.FileMode) error {
	if filepath.Base(name) == "full" {
		return provider.ErrNoSpace
	}
	return g.Files.Write(ctx, name, r, mode)
}

// update has the guest take in the checkout, and returns the conflicts.
func (f *fixture) update() []string {
	f.Helper()
	require.NoError(f, f.tryUpdate())
	return f.ws.Conflicts()
}

func (f *fixture) tryUpdate() error {
	opts := f.ws.Options()
	opts.UID, opts.GID = os.Getuid(), os.Getgid()
	next, err := workspace.Capture(f.Context(), f.store, f.host, opts)
	require.NoError(f, err)
	root, err := os.OpenRoot(f.guest)
	require.NoError(f, err)
	defer root.Close()
	f.ws, err = f.ws.Update(f.Context(), guestFiles{fileops.Files{FS: fileops.Root{Root: root}, Dir: "."}}, ".", next)
	return err
}

func TestWhatAFailedUpdateHasWrittenIsNotTheGuestsWork(t *testing.T) {
	first := files{"a": "1", "d/a": "1", "d/full": "1", "z": "1"}
	f := started(t, first)
	f.write(f.host, files{"a": "2", "d/a": "2", "d/full": "2", "z": "2"})
	require.ErrorIs(t, f.tryUpdate(), provider.ErrNoSpace)
	assert.Empty(t, summary(f.changes()))
	f.write(f.host, first)
	assert.Empty(t, f.update())
	assert.Equal(t, f.read(f.host), f.read(f.guest))
}

func TestWhatBecomesIgnoredStaysInTheGuest(t *testing.T) {
	f := started(t, files{"out/x": "1"})
	f.write(f.host, files{".gitignore": "out/"})
	assert.Empty(t, f.update())
	assert.Equal(t, "1", f.read(f.guest)["out/x"])
}

func TestAnAppliedLinkMakesWhatIsBehindItNeedApproval(t *testing.T) {
	f := started(t, files{"scripts/pre-commit": "1"})
	f.write(f.guest, files{".husky": link + "scripts"})
	gate := workspace.Gate{Applied: func(_ context.Context, next *workspace.Workspace) { f.ws = next }}
	require.NoError(t, f.changesThrough(gate).Apply(t.Context(), workspace.Review{Approve: []string{".husky"}}))
	f.write(f.guest, files{"scripts/pre-commit": "2"})
	assert.ErrorIs(t, f.changes().Apply(t.Context(), workspace.Review{}), workspace.ErrNeedsApproval)
}

func TestGitInTheGuestFollowsAnUpdate(t *testing.T) {
	for _, hasHistory := range []bool{false, true} {
		f := newFixture(t)
		f.commit(f.host, files{"a": "1", "b": "1"})
		f.capture(workspace.Options{History: hasHistory})
		f.write(f.guest, files{"b": "mine"})
		f.sh(f.guest, "git status")
		f.commit(f.host, files{"a": "2", "d/new": "2"})
		assert.Empty(t, f.update())
		assert.Equal(t, "M b", strings.TrimSpace(f.sh(f.guest, "git fsck --no-dangling && git status --porcelain")))

		f.sh(f.guest, "git commit -qam 'my own'")
		f.commit(f.host, files{"a": "3"})
		assert.Empty(t, f.update())
		assert.Contains(t, f.sh(f.guest, "git fsck --no-dangling && git log -1"), "my own")
		assert.Equal(t, []string{"modified b"}, summary(f.changes()))
	}
}

func TestAConflictLastsUntilTheSidesAgree(t *testing.T) {
	f := started(t, files{"edited": "1", "removed": "1"})
	f.write(f.host, files{"edited": "host", "added": "host"})
	f.sh(f.host, "rm removed")
	f.write(f.guest, files{"edited": "guest", "added": "guest", "removed": "guest"})
	all := []string{"added", "edited", "removed"}
	for range 2 {
		assert.Equal(t, all, f.update())
		assert.Equal(t, all, named(t, f.changes().Apply(t.Context(), workspace.Review{}), workspace.ErrConflict))
	}
	f.write(f.guest, files{"edited": "1", "added": "host"})
	f.sh(f.guest, "rm removed")
	assert.Empty(t, f.update())
	assert.Equal(t, files{"edited": "host", "added": "host"}, f.read(f.guest))
	assert.Empty(t, summary(f.changes()))
}

// Files, links and directories take each other's places on both sides. What either side has written is never lost, and without
// a conflict both end up the same.
func TestAnUpdateLosesNothing(t *testing.T) {
	random := rand.New(rand.NewPCG(24, 1))
	paths := []string{"a", "a/x", "a/x/y", "b", "b/x", "c"}
	edit := func(f *fixture, dir, text string) {
		name := paths[random.IntN(len(paths))]
		for parent := filepath.Dir(name); parent != "."; parent = filepath.Dir(parent) {
			if info, err := os.Lstat(filepath.Join(dir, parent)); err == nil && !info.IsDir() {
				require.NoError(t, os.Remove(filepath.Join(dir, parent)))
			}
		}
		require.NoError(t, os.RemoveAll(filepath.Join(dir, name)))
		if kind := random.IntN(4); kind > 0 {
			f.write(dir, files{name: []string{link, "", ""}[kind-1] + text})
		}
	}
	withoutDirs := func(tree files) files {
		maps.DeleteFunc(tree, func(name, _ string) bool { return strings.HasSuffix(name, "/") })
		return tree
	}
	f := newFixture(t)
	for round := range 60 {
		f.host = f.newDir(nil)
		for range 4 {
			edit(f, f.host, "old")
		}
		f.capture(workspace.Options{})
		edit(f, f.host, "host")
		edit(f, f.host, "host")
		edit(f, f.guest, "guest")
		host, guest := withoutDirs(f.read(f.host)), withoutDirs(f.read(f.guest))

		conflicts := f.update()
		for name, text := range guest {
			if strings.HasSuffix(text, "guest") {
				require.Equal(t, text, f.read(f.guest)[name], "round %d", round)
			}
		}
		err := f.changes().Apply(t.Context(), workspace.Review{})
		for name, text := range host {
			if strings.HasSuffix(text, "host") {
				require.Equal(t, text, f.read(f.host)[name], "round %d", round)
			}
		}
		if len(conflicts) == 0 {
			require.NoError(t, err, "round %d", round)
			require.Equal(t, withoutDirs(f.read(f.host)), withoutDirs(f.read(f.guest)), "round %d", round)
		}
	}
}
