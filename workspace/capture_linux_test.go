package workspace_test

import (
	"context"
	"encoding/binary"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
)

func TestCopyIsACleanRepositoryWithOneCommit(t *testing.T) {
	for _, format := range []string{"sha1", "sha256"} {
		t.Run(format, func(t *testing.T) {
			f := newFixture(t)
			f.sh(f.host, "git init -q --object-format="+format)
			f.commit(f.host, files{"a.txt": "old\n", "gone": "x"})
			f.sh(f.host, "rm gone; mkdir empty")
			f.write(f.host, files{
				".gitattributes": "* text=auto\n*.bat text eol=crlf\n*.id ident\n" +
					"*.wide working-tree-encoding=UTF-16\n*.big filter=lfs\n",
				"a.txt": "not committed\n", "crlf.txt": "a\r\nb\r\n", "mixed.bat": "a\r\nb\n", "x.id": "$Id: 12 $\n",
				"x.wide": "\xff\xfea\x00", "x.big": "data",
				"run": program + "#!/bin/sh\n", "a/b": "", "a-b": "", "a.b/c": "", "a0": "", "caf\xe9 \"x\"\n": "odd",
				"long":   strings.Repeat("0123456789", 500_000),
				"to-dir": link + "a", "dangling": link + "nowhere", "self": link + "self", "absolute": link + "/etc/hostname",
				"up": link + "../canary",
			})
			before := f.read(f.host)
			f.capture(workspace.Options{})

			assert.Equal(t, before, f.read(f.guest))
			assert.Equal(t, before, f.read(f.host))
			f.requireClean()
			assert.Equal(t, "1\n", f.sh(f.guest, "git rev-list --all --count"))
			assert.Empty(t, f.patch(f.changes(), workspace.Review{}))
			assert.Equal(t, "2\n",
				f.sh(f.guest, "export HOME=$PWD/none; echo more >>a.txt; git commit -qam more; git rev-list --count HEAD"))
		})
	}
}

func TestGitSeesAnEditThatKeepsSizeAndSecond(t *testing.T) {
	f := started(t, files{"a": "one"})
	assert.Equal(t, " M a\n", f.sh(f.guest, "cp -p a ../a; printf two >a; touch -r ../a a; git status --porcelain"))
}

func TestEmptyFolder(t *testing.T) {
	started(t, nil).requireClean()
}

func TestIgnoresAsGitDoes(t *testing.T) {
	for _, index := range []string{"--index-version 2", "--index-version 4", "--split-index"} {
		t.Run(index, func(t *testing.T) {
			f := newFixture(t)
			f.commit(f.host, files{"build/tracked.o": "x", "tracked.log": "x", "dropped.log": "x"})
			f.sh(f.host,
				"git update-index "+index+"; git rm -q --cached dropped.log; echo x >intended.log; git add -N intended.log")
			f.write(f.home, files{".config/git/ignore": "*.swp\n"})
			f.write(f.host, files{
				".gitignore": "\ufeff*.log\r\nbuild/\r\n!wanted.log\r\n/top\r\n", ".git/info/exclude": "mine\n",
				"sub/.gitignore": "!*.log\nlocal\n",
				"build/new.o":    "x", "a.log": "x", "wanted.log": "x", "top": "x", "sub/top": "x", "sub/b.log": "x",
				"sub/local": "x", "local": "x", "mine": "x", "a.swp": "x",
			})
			f.capture(workspace.Options{})

			assert.ElementsMatch(t, strings.Fields(f.sh(f.host, "git ls-files -co --exclude-standard")),
				slices.Collect(maps.Keys(f.read(f.guest))))
			assert.Equal(t, workspace.Ignored, f.leftOut()["build/new.o"])
			f.requireClean()

			f.write(f.guest, files{
				".gitignore": "new\n", "new": "x", "b.log": "x", "b.swp": "x", "build/other.o": "x", "build/tracked.o": "y",
				"sub/c.log": "x",
			})
			assert.Equal(t, []string{
				"modified .gitignore", "modified build/tracked.o", "added new", "added sub/c.log",
			}, summary(f.changes()))
		})
	}
}

func TestWorktreeWithSubmodule(t *testing.T) {
	f := newFixture(t)
	library, main := f.newDir(nil), f.newDir(nil)
	f.commit(library, files{"lib.c": "x\n", "notes.log": "x", "kept.o": "x"})
	f.commit(library, files{".gitignore": "*.o\n"})
	f.commit(main, files{"main.c": "x\n", "tracked.log": "x"})
	f.commit(main, files{".gitignore": "*.log\n"})
	f.sh(main, "git submodule -q add "+library+" lib; git commit -qm lib; git worktree add -q -b side "+f.host)
	f.sh(f.host, "git submodule -q update --init; touch lib/new.o lib/new.log")
	f.capture(workspace.Options{})

	assert.ElementsMatch(t,
		strings.Fields(".gitignore .gitmodules main.c tracked.log "+
			"lib/.gitignore lib/lib.c lib/notes.log lib/new.log lib/kept.o"),
		slices.Collect(maps.Keys(f.read(f.guest))))
	f.requireClean()

	f.write(f.guest, files{"lib/lib.c": "y\n", "lib/more.o": "x"})
	changes := f.changes()
	assert.Equal(t, []string{"modified lib/lib.c"}, summary(changes))
	f.gitApply(f.host, f.patch(changes, workspace.Review{}))
	assert.Equal(t, "y\n", f.read(f.host)["lib/lib.c"])
}

func TestDirectoryInsideARepository(t *testing.T) {
	f := newFixture(t)
	top := f.host
	f.commit(top, files{"apps/web/a": "x\n", "apps/web/tracked.log": "x"})
	f.write(top, files{".gitignore": "*.log\n/apps/web/out\nscratch\n", "apps/.gitignore": "/web/tmp\n", "scratch/a": "x"})
	f.host = filepath.Join(top, "apps/web")
	f.write(f.host, files{"out": "x", "tmp": "x", "b.log": "x"})
	f.capture(workspace.Options{})
	assert.Equal(t, files{"a": "x\n", "tracked.log": "x"}, f.read(f.guest))

	f.write(f.guest, files{"a": "y\n", "c.log": "x"})
	assert.Equal(t, " M a\n", f.sh(f.guest, "git status --porcelain"))
	f.gitApply(f.host, f.patch(f.changes(), workspace.Review{}))
	assert.Equal(t, "y\n", f.read(f.host)["a"])

	_, err := workspace.Capture(t.Context(), f.store, f.host, workspace.Options{History: true})
	assert.ErrorIs(t, err, errors.ErrUnsupported)

	f.host = filepath.Join(top, "scratch")
	f.capture(workspace.Options{})
	assert.Equal(t, files{"a": "x"}, f.read(f.guest), "an ignored directory that is asked for by name")
}

const dummyKey = "-----BEGIN OPENSSH PRIVATE" + " KEY-----\nZHVtbXk=\n"

func TestCredentialsAreLeftOut(t *testing.T) {
	f := newFixture(t)
	public := files{
		"main.go": "const key = `\n" + dummyKey + "`\n", "cert.pem": "-----BEGIN CERTIFICATE-----\n", "id_rsa.pub": "x",
		"a/.gitmodules": "[submodule \"a\"]\nurl = git@git.test:a\n",
	}
	f.commit(f.host, public)
	f.commit(f.host, files{".env": "x"})
	f.write(f.host, files{
		"api/.ENV.local": "x", ".envrc": "x", ".npmrc": "_auth=x", ".aws/credentials": "x", "id_ed25519": "x",
		"deploy": dummyKey, "sub/.GIT/config": "x",
		"saved":    "\ufeff" + strings.ReplaceAll(dummyKey, "\n", "\r\n"),
		"wide":     "\xff\xfe" + strings.Join(strings.Split(dummyKey, ""), "\x00"),
		"both.pem": "subject=x\n" + dummyKey, "account.json": `{"private_key": "` + dummyKey,
		"age.txt":     "# created\nAGE-SECRET-KEY-1DUMMY\n",
		".gitmodules": "[submodule \"a\"]\r\n\turl = https://dummy@git.test/a\r\n",
	})
	f.sh(f.host, "mkfifo pipe; git remote add origin https://me:dummy@git.test/r")
	f.capture(workspace.Options{})

	credential, key := workspace.Credential, workspace.PrivateKey
	assert.Equal(t, map[string]workspace.Reason{
		".env": credential, "api/.ENV.local": credential, ".envrc": credential, ".npmrc": credential,
		".aws/credentials": credential, "id_ed25519": credential,
		".gitmodules": credential, ".git/config": credential, "deploy": key, "saved": key, "wide": key, "both.pem": key,
		"account.json": key, "age.txt": key,
		"pipe": workspace.Special, "sub/.GIT": workspace.Reserved,
	}, f.leftOut())
	maps.Copy(public, files{"api/": "", ".aws/": "", "sub/": ""})
	assert.Equal(t, public, f.read(f.guest))
	f.requireClean()

	f.sh(f.guest, "rm -r api .aws sub")
	assert.Empty(t, f.changes().Files(), "what was left out is not deleted")
}

func TestTheListCanBeAdjusted(t *testing.T) {
	f := newFixture(t)
	f.write(f.host, files{
		".gitignore": ".env\n", ".env": "x", ".env.prod": "x", "testdata/key": dummyKey, "testdata/private/a": "x",
		"notes.MD": "x",
	})
	time.Sleep(settled)
	adjusted := workspace.Options{Keep: []string{"/.env", "testdata/"}, LeaveOut: []string{"*.md", "private/"}}
	for range 2 {
		f.capture(workspace.Options{})
		assert.Equal(t, map[string]workspace.Reason{
			".env": workspace.Credential, ".env.prod": workspace.Credential, "testdata/key": workspace.PrivateKey,
		}, f.leftOut())
		f.capture(adjusted)
		assert.Equal(t, files{".gitignore": ".env\n", ".env": "x", "testdata/key": dummyKey}, f.read(f.guest))
		assert.Equal(t, workspace.Requested, f.leftOut()["testdata/private"])
		f.requireClean()
	}
	f.write(f.guest, files{".env": "y", "new.md": "x"})
	err := f.changes().Apply(t.Context(), workspace.Review{})
	assert.Equal(t, []string{"new.md"}, named(t, err, workspace.ErrRefused))
}

func TestHistory(t *testing.T) {
	f := newFixture(t)
	origin := f.newDir(nil)
	f.commit(origin, files{"a": "1"})
	f.sh(origin, "git tag -am first v1; git gc -q; git clone -q --shared . "+f.host)
	f.commit(f.host, files{"a": "2"})
	f.sh(f.host, `git remote set-url origin 'https://me:dummy-1@git.test/r?token=dummy-2'
		git remote add other git@git.test:r
		git config http.extraHeader 'Authorization: dummy-3'
		git config url.https://dummy-4@git.test/.insteadOf x; git config some.unknown dummy-5
		echo dummy-6 >.git/hooks/pre-commit; echo 3 >a`)
	f.capture(workspace.Options{History: true})

	f.requireClean()
	assert.Equal(t, "main\n3\n1\n2\n",
		f.sh(f.guest, "git branch --show-current; git rev-list --count HEAD; git show v1:a; echo; git show HEAD~:a; echo"))
	assert.Equal(t, "https://git.test/r\ngit@git.test:r\norigin/main\n",
		f.sh(f.guest, "git remote get-url origin; git remote get-url other; git rev-parse --abbrev-ref @{upstream}"))
	assert.Empty(t, f.sh(f.guest, "grep -rl dummy . || true"))

	f.sh(f.host, "git checkout -qf --detach v1")
	f.capture(workspace.Options{History: true})
	f.requireClean()
	assert.Equal(t, "1\n", f.sh(f.guest, "git branch --show-current; git rev-list --count HEAD"))

	f.host = f.newDir(nil)
	f.sh(f.host, "git init -q -b unborn; touch a")
	f.capture(workspace.Options{History: true})
	f.requireClean()
}

func TestOwner(t *testing.T) {
	f := started(t, files{"d/a": "x", "l": link + "d"})
	ws, err := workspace.Capture(t.Context(), f.store, f.host, workspace.Options{UID: 1000, GID: 2000})
	require.NoError(t, err)
	owners := map[[2]uint32]bool{}
	require.NoError(t, handle.Value(f.store).Do(t.Context(), func(tx *catalog.Tx) error {
		found, err := tx.Load(string(ws.Snapshot()))
		require.NoError(t, err)
		top, err := tx.Top(found.Root)
		require.NoError(t, err)
		return tx.Entries(t.Context(), top,
			func(e provider.Entry) error { owners[[2]uint32{e.UID, e.GID}] = true; return nil })
	}))
	assert.Equal(t, map[[2]uint32]bool{{1000, 2000}: true}, owners)
}

// settled is longer than a tick of the filesystem's clock, within which no file's times are trusted.
const settled = 60 * time.Millisecond

// opened has the kernel say which files in a directory work opens.
func opened(t *testing.T, dir string, work func()) (names []string) {
	watch, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	require.NoError(t, err)
	defer unix.Close(watch)
	_, err = unix.InotifyAddWatch(watch, dir, unix.IN_OPEN)
	require.NoError(t, err)
	work()
	events := make([]byte, 1<<16)
	size, err := unix.Read(watch, events)
	require.NoError(t, err)
	for events = events[:size]; len(events) > 0; {
		end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(events[12:])
		if binary.NativeEndian.Uint32(events[4:])&unix.IN_ISDIR == 0 {
			names = append(names, unix.ByteSliceToString(events[unix.SizeofInotifyEvent:end]))
		}
		events = events[end:]
	}
	return names
}

func TestSecondCaptureReadsOnlyWhatChanged(t *testing.T) {
	f := newFixture(t)
	f.write(f.host, files{"a": "1", "b": "2", "c": "3", "key": dummyKey})
	reads := func() []string {
		time.Sleep(settled)
		return opened(t, f.host, func() { f.capture(workspace.Options{}) })
	}
	assert.Equal(t, []string{"a", "b", "c", "key"}, reads())
	first := f.ws.Snapshot()
	assert.Empty(t, reads())
	assert.Equal(t, first, f.ws.Snapshot())

	f.sh(f.host, "cp -p b ../b; printf 9 >b; touch -r ../b b")
	assert.Equal(t, []string{"b"}, reads(), "it has its old size and time")
	require.NoError(t, f.store.Remove(t.Context(), first))
	_, err := f.store.Collect(t.Context())
	require.NoError(t, err)
	assert.Empty(t, reads())
	assert.Equal(t, files{"a": "1", "b": "9", "c": "3"}, f.read(f.guest))
	f.requireClean()

	require.NoError(t, f.store.Remove(t.Context(), f.ws.Snapshot()))
	notes, err := os.ReadDir(filepath.Join(f.scratch, "store/notes"))
	require.NoError(t, err)
	assert.Empty(t, notes)
	assert.Len(t, reads(), 4)
}

func TestOpen(t *testing.T) {
	f := started(t, files{".gitignore": "caf\xe9\n", "caf\xe9": "x", ".env": "x"})
	first := f.ws
	store, err := snapshot.Open(filepath.Join(f.scratch, "store"), snapshot.Options{})
	require.NoError(t, err)
	f.ws, err = workspace.Open(t.Context(), store, first.Snapshot()[:12])
	require.NoError(t, err)
	assert.Equal(t, []any{first.Snapshot(), f.host, first.LeftOut()}, []any{f.ws.Snapshot(), f.ws.Dir(), f.ws.LeftOut()})

	f.write(f.guest, files{"caf\xe9": "y", "new": "x\n"})
	require.NoError(t, os.RemoveAll(f.host))
	changes := f.changes()
	assert.Equal(t, []string{"added new"}, summary(changes))
	assert.Contains(t, f.patch(changes, workspace.Review{}), "+x\n", "a patch needs no checkout")
	assert.ErrorIs(t, changes.Apply(t.Context(), workspace.Review{}), fs.ErrNotExist)

	_, err = workspace.Open(t.Context(), store, f.after())
	assert.ErrorIs(t, err, snapshot.ErrNotFound)
}

func TestBadCaptures(t *testing.T) {
	f := newFixture(t)
	f.commit(f.host, files{"a": "x"})
	damaged := f.newDir(files{".git/HEAD": "ref: refs/heads/main\n", ".git/index": "DIRC\x00\x00\x00\x02\xff\xff\xff\xff"})
	for want, try := range map[string]struct {
		dir  string
		opts workspace.Options
	}{
		"no directory is named":    {dir: ""},
		"no such file":             {dir: f.host + "/none"},
		"not a directory":          {dir: f.host + "/a"},
		"git's own directory":      {dir: f.host + "/.git"},
		"holds the snapshot store": {dir: f.scratch, opts: workspace.Options{LeaveOut: []string{"/dir*"}}},
		"in the snapshot store":    {dir: f.scratch + "/store/manifests"},
		"index is damaged":         {dir: damaged},
		"is not an owner":          {f.host, workspace.Options{UID: -1}},
		`pattern "./a"`:            {f.host, workspace.Options{LeaveOut: []string{"./a"}}},
		`pattern "[a"`:             {f.host, workspace.Options{Keep: []string{"[a"}}},
	} {
		_, err := workspace.Capture(t.Context(), f.store, try.dir, try.opts)
		assert.ErrorContains(t, err, want)
	}

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := workspace.Capture(ctx, f.store, f.host, workspace.Options{})
	assert.ErrorIs(t, err, context.Canceled)

	require.NoError(t, os.Truncate(f.host+"/a", 1<<40))
	_, err = workspace.Capture(t.Context(), f.store, f.host, workspace.Options{})
	assert.ErrorIs(t, err, workspace.ErrLimit)
}
