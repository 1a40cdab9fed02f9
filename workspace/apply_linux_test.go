package workspace_test

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/workspace"
)

var poem = "one\ntwo\nthree\nfour\nfive\nsix\nseven\neight\nnine\nten\n"

// busy is a fixture whose guest has made every kind of change, and committed half.
func busy(t *testing.T) *fixture {
	f := started(t, files{
		"moved": "same\n", "poem": poem, "edited": "a\n", "old/deep/deleted": "bye\n", "script": "#!/bin/sh\n",
		"latin1": "caf\xe9\n", "crlf": "a\r\nb\r\n",
		"was-file": "file\n", "was-dir/a": "dir\n", "was-link": link + "edited", "untouched": "x",
	})
	f.sh(f.guest, `mkdir -p new/deep; git mv moved new/deep/moved; git rm -qr old; echo b >>edited; git commit -qam half
		mv poem verse; echo eleven >>verse; chmod +x script; rm -r was-file was-dir`)
	f.write(f.guest, files{
		"binary": "\x00\x01\xff", "latin1": "th\xe9\n", "crlf": "a\r\nc\r\n", "was-file/a": "now a directory\n",
		"was-dir": link + "new", "was-link": "now a file\n",
	})
	return f
}

func TestEveryKindOfChangeComesBack(t *testing.T) {
	f := busy(t)
	changes, before, want := f.changes(), f.read(f.host), f.read(f.guest)
	assert.Equal(t, []string{
		"added binary", "modified crlf", "modified edited", "modified latin1", "renamed moved new/deep/moved",
		"removed old/deep/deleted", "modified script",
		"renamed poem verse", "added was-dir", "removed was-dir/a", "removed was-file", "added was-file/a",
		"modified was-link",
	}, summary(changes))
	assert.Equal(t, workspace.File{
		Path: "script", Op: workspace.Modified, OldMode: 0o644, Mode: 0o755, Size: 10,
		SHA256: fmt.Sprintf("%x", sha256.Sum256([]byte("#!/bin/sh\n"))),
	}, changes.Files()[6])

	patch, patched := f.patch(changes, workspace.Review{}), f.newDir(before)
	assert.Contains(t, patch, "rename from poem\nrename to verse\n")
	assert.Contains(t, patch, "@@ -8,3 +8,4 @@\n eight\n nine\n ten\n+eleven\n")
	f.gitApply(patched, patch)
	assert.Equal(t, want, f.read(patched))

	for range 2 { // the second finds nothing left to do
		require.NoError(t, changes.Apply(t.Context(), workspace.Review{}))
		assert.Equal(t, want, f.read(f.host))
	}
}

func TestHostChangesAreNamedConflicts(t *testing.T) {
	f := busy(t)
	f.write(f.host, files{
		"edited": "c\n", "binary": "mine", "moved": "mine", "old/deep/deleted": "mine", "was-dir/mine": "x",
		"untouched": "mine", "latin1": program + "caf\xe9\n",
	})
	f.sh(f.host, "rm crlf")
	changes, before := f.changes(), f.read(f.host)

	err := changes.Apply(t.Context(), workspace.Review{})
	conflicts := named(t, err, workspace.ErrConflict)
	assert.Equal(t, []string{
		"binary", "crlf", "edited", "latin1", "new/deep/moved", "old/deep/deleted", "was-dir",
	}, conflicts)
	assert.ErrorContains(t, err, `"edited": workspace: changed on the host`)
	assert.ErrorContains(t, err, `as "moved"`)
	assert.Equal(t, before, f.read(f.host))
	assert.NotEmpty(t, f.patch(changes, workspace.Review{}), "a patch saves the work")

	require.NoError(t, changes.Apply(t.Context(), workspace.Review{Skip: conflicts}))
	host := f.read(f.host)
	assert.Equal(t, []string{"c\n", "mine", "x", poem + "eleven\n"}, []string{
		host["edited"], host["untouched"], host["was-dir/mine"], host["verse"],
	})
}

func TestPermissionsAndIgnoredFilesStay(t *testing.T) {
	f := started(t, files{".gitignore": "*.o\n", "private": "a", "tool": "b", "d/a.c": "c", "d/a.o": "d"})
	f.sh(f.host, "chmod 600 private; chmod 640 tool; ln private ../other-name")
	f.sh(f.guest, "echo more >>private; chmod 4777 tool; rm -r d")
	require.NoError(t, f.changes().Apply(t.Context(), workspace.Review{}))
	assert.Equal(t, "600\n750\na.o\na", f.sh(f.host, "stat -c %a private tool; ls d; cat ../other-name"))
}

func TestRootLeavesACheckoutItsOwners(t *testing.T) {
	f := started(t, files{"a": "1", "old/x": "2"})
	owner := fmt.Sprint(cmp.Or(os.Getuid(), 1234))
	f.sh(f.host, "chown -R "+owner+" .")
	f.write(f.guest, files{"a": "3", "new/b": "4", "l": link + "a"})
	require.NoError(t, f.changes().Apply(t.Context(), workspace.Review{}))
	assert.Empty(t, f.sh(f.host, "find . ! -uid "+owner))
}

func TestPatchOfFilesThatGitConverts(t *testing.T) {
	f := newFixture(t)
	f.commit(f.host, files{
		".gitattributes": "* text=auto\n*.bat text eol=crlf\n", "a.bat": "a\r\nb\r\n", "unix": "a\nb\n",
	})
	f.capture(workspace.Options{})
	f.write(f.guest, files{"a.bat": "a\r\nc\r\n", "unix": "a\nc\n", "new.bat": "d\r\n"})
	f.gitApply(f.host, f.patch(f.changes(), workspace.Review{}))
	assert.Equal(t, f.read(f.guest), f.read(f.host))
}

func TestPatchPutsADirectoryWhereALinkWas(t *testing.T) {
	f := started(t, files{"a": link + "x"})
	f.sh(f.guest, "mv a b; mkdir a; echo new >a/file")
	f.gitApply(f.host, f.patch(f.changes(), workspace.Review{}))
	assert.Equal(t, f.read(f.guest), f.read(f.host))
}

func TestManyFilesAtOnce(t *testing.T) {
	tree := files{}
	for i := range 300 {
		tree[fmt.Sprint("old/", i)] = fmt.Sprint(i % 7)
	}
	f := started(t, tree)
	f.sh(f.guest, "mv old new")
	changes := f.changes()
	assert.Contains(t, summary(changes), "renamed old/299 new/299")
	require.NoError(t, changes.Apply(t.Context(), workspace.Review{}))
	assert.Equal(t, f.read(f.guest), f.read(f.host))
}

func TestGate(t *testing.T) {
	f := started(t, files{"a": "1", "b": "2"})
	f.write(f.guest, files{"a": "3", "b": "4", ".env": "x", ".envrc": "y", "skipped/x": "z"})
	before, denied := f.read(f.host), errors.New("not on a Friday")
	var calls []string
	var outcomes []error
	changes := f.changesThrough(workspace.Gate{
		Decide: func(_ context.Context, action string, file workspace.File, refusal error) error {
			assert.Equal(t, before, f.read(f.host))
			calls = append(calls, fmt.Sprint(action, " ", file.Path, " ", refusal != nil))
			return map[string]error{"b": denied}[file.Path]
		},
		Done: func(action string, err error) { calls, outcomes = append(calls, action+" done"), append(outcomes, err) },
	})

	var patch strings.Builder
	review := workspace.Review{Skip: []string{"./skipped/"}, Approve: []string{".env"}}
	errs := []error{changes.WritePatch(t.Context(), &patch, review), changes.Apply(t.Context(), review)}
	for _, err := range errs {
		assert.Equal(t, []string{".env", "b"}, named(t, err, workspace.ErrRefused))
		assert.Equal(t, []string{".envrc"}, named(t, err, workspace.ErrNeedsApproval))
		assert.ErrorIs(t, err, denied)
	}
	assert.Empty(t, patch.String())
	assert.ErrorContains(t, changes.Apply(t.Context(), workspace.Review{Skip: []string{f.host + "/b"}}),
		"must be relative")
	require.NoError(t, changes.Apply(t.Context(), workspace.Review{
		Skip: []string{"skipped", ".env", "b"}, Approve: []string{".envrc"},
	}))
	assert.Equal(t, files{"a": "3", "b": "2", ".envrc": "y"}, f.read(f.host))
	assert.Equal(t, []string{
		"patch .env true", "patch .envrc true", "patch a false", "patch b false", "patch done",
		"apply .env true", "apply .envrc true", "apply a false", "apply b false", "apply done",
		"apply done", "apply .envrc false", "apply a false", "apply done",
	}, calls)
	assert.Equal(t, []error{errs[0], errs[1], nil}, []error{outcomes[0], outcomes[1], outcomes[3]})
}

func TestHostChangesWhileTheGateWaits(t *testing.T) {
	f := started(t, files{"a": "1"})
	f.write(f.guest, files{"a": "2"})
	err := f.changesThrough(workspace.Gate{Decide: func(ctx context.Context, _ string, _ workspace.File, _ error) error {
		f.write(f.host, files{"a": "3"})
		_, err := f.store.Collect(ctx) // which would wait for ever if Apply held the store
		return err
	}}).Apply(t.Context(), workspace.Review{})
	assert.Equal(t, []string{"a"}, named(t, err, workspace.ErrConflict))
}

func TestOnlyOneOfTwoAppliesWins(t *testing.T) {
	f := started(t, files{"a": "0", "b": "0"})
	var errs [2]error
	var rivals [2]*workspace.Changes
	for i := range rivals {
		f.write(f.guest, files{"a": fmt.Sprint("a", i), "b": fmt.Sprint("b", i)})
		rivals[i] = f.changes()
	}
	var running sync.WaitGroup
	for i, changes := range rivals {
		running.Go(func() { errs[i] = changes.Apply(t.Context(), workspace.Review{}) })
	}
	running.Wait()
	winner := map[bool]int{true: 0, false: 1}[errs[0] == nil]
	assert.NoError(t, errs[winner])
	assert.ErrorIs(t, errs[1-winner], workspace.ErrConflict)
	assert.Equal(t, files{"a": fmt.Sprint("a", winner), "b": fmt.Sprint("b", winner)}, f.read(f.host))
}

// at calls event at work's nth checkpoint, and reports whether work got that far.
func at(n int, event, work func()) (reached bool) {
	workspace.SetCheckpoint(func() {
		n--
		if n == 0 {
			reached = true
			event()
		}
	})
	defer workspace.SetCheckpoint(func() {})
	work()
	return reached
}

// crashAt stops work dead. All that is deferred on the way closes files, as a process's end would.
func crashAt(n int, work func()) (crashed bool) {
	type crash struct{}
	defer func() {
		cause := recover()
		crashed = cause == (crash{})
		if cause != nil && !crashed {
			panic(cause)
		}
	}()
	return at(n, func() { panic(crash{}) }, work)
}

func (f *fixture) reset(tree files) {
	require.NoError(f, os.RemoveAll(f.host))
	f.write(f.host, tree)
}

func (f *fixture) open() error {
	_, err := workspace.Open(f.Context(), f.store, f.ws.Snapshot())
	return err
}

func TestApplyIsAllOrNothingAcrossACrash(t *testing.T) {
	f := busy(t)
	changes, before, after := f.changes(), f.read(f.host), f.read(f.guest)
	apply := func() { require.NoError(t, changes.Apply(t.Context(), workspace.Review{})) }
	settlers := map[string]func(){
		"Open":    func() { require.NoError(t, f.open()) },
		"Capture": func() { f.capture(workspace.Options{}); require.Equal(t, f.read(f.host), f.read(f.guest)) },
		"Apply":   func() { apply(); require.Equal(t, after, f.read(f.host)) },
	}
	for name, settle := range settlers {
		step := 1
		for f.reset(before); crashAt(step, apply); step++ {
			settle()
			require.Contains(t, []files{before, after}, f.read(f.host), "%s after step %d", name, step)
			journals, err := os.ReadDir(filepath.Join(f.scratch, "store/workspaces"))
			require.NoError(t, err)
			require.Empty(t, journals)
			f.reset(before)
		}
		assert.Greater(t, step, 30)
	}
}

func TestUndoingSurvivesCrashesToo(t *testing.T) {
	f := busy(t)
	changes, before, after := f.changes(), f.read(f.host), f.read(f.guest)
	apply := func() { require.NoError(t, changes.Apply(t.Context(), workspace.Review{})) }
	for step := 1; crashAt(step, apply); step++ {
		for again := 1; crashAt(again, func() { require.NoError(t, f.open()) }); {
			again++
		}
		require.Contains(t, []files{before, after}, f.read(f.host), "step %d", step)
		f.reset(before)
	}
}

func TestApplyIsUndoneIfItCannotFinish(t *testing.T) {
	f := busy(t)
	changes, before, after := f.changes(), f.read(f.host), f.read(f.guest)
	for step, reached := 1, true; reached; step++ {
		f.reset(before)
		var err error
		ctx, cancel := context.WithCancel(t.Context())
		reached = at(step, cancel, func() { err = changes.Apply(ctx, workspace.Review{}) })
		cancel()
		if err == nil {
			require.Equal(t, after, f.read(f.host))
		} else {
			require.ErrorIs(t, err, context.Canceled)
			require.Equal(t, before, f.read(f.host), "step %d", step)
		}
	}

	f.reset(before)
	var err error
	at(1, func() {
		f.write(f.host, files{"script": "saved at the last moment"})
	}, func() { err = changes.Apply(t.Context(), workspace.Review{}) })
	assert.Equal(t, []string{"script"}, named(t, err, workspace.ErrConflict))
	before["script"] = "saved at the last moment"
	assert.Equal(t, before, f.read(f.host))
}

// halfApplied has crashed with "a" replaced and "b" not.
func halfApplied(t *testing.T) *fixture {
	f := started(t, files{"a": "old a", "b": "old b"})
	f.write(f.guest, files{"a": "new a", "b": "new b"})
	changes := f.changes()
	for step := 1; f.read(f.host)["a"] != "new a"; step++ {
		require.True(t, crashAt(step, func() { require.NoError(t, changes.Apply(t.Context(), workspace.Review{})) }))
		if f.read(f.host)["a"] != "new a" {
			require.NoError(t, f.open())
		}
	}
	return f
}

func TestAnEditAfterACrashIsNotLost(t *testing.T) {
	f := halfApplied(t)
	assert.Equal(t, "?? a\n?? b\n", f.sh(f.host, "git init -q; git status --porcelain"))
	f.write(f.host, files{"a": "mine"})
	for range 2 {
		assert.Equal(t, []string{"a"}, named(t, f.open(), workspace.ErrConflict))
	}
	f.sh(f.host, "mv a saved")
	require.NoError(t, f.open())
	assert.Equal(t, files{"a": "old a", "b": "old b", "saved": "mine"}, f.read(f.host))
}

func TestALostStageIsReportedOnce(t *testing.T) {
	f := halfApplied(t)
	f.sh(f.host, "rm -r .sandbox-apply-*")
	assert.ErrorContains(t, f.open(), "may hold some of the changes")
	require.NoError(t, f.open())
	assert.Equal(t, files{"a": "new a", "b": "old b"}, f.read(f.host))
}

func TestPatchReportsAFailedWrite(t *testing.T) {
	f := busy(t)
	closed, err := os.Create(filepath.Join(f.scratch, "patch"))
	require.NoError(t, err)
	require.NoError(t, closed.Close())
	assert.ErrorIs(t, f.changes().WritePatch(t.Context(), closed, workspace.Review{}), fs.ErrClosed)
}

func TestAFileSavedAtAnyMomentIsNotReplaced(t *testing.T) {
	f := started(t, nil)
	f.write(f.guest, files{"a": "the guest's"})
	changes := f.changes()
	for step, reached := 1, true; reached; step++ {
		var err error
		reached = at(step, func() { f.write(f.host, files{"a": "mine"}) }, func() {
			err = changes.Apply(t.Context(), workspace.Review{})
		})
		if reached {
			require.Equal(t, files{"a": "mine"}, f.read(f.host), "step %d: %v", step, err)
			require.NoError(t, os.Remove(f.host+"/a"))
		}
	}
}
