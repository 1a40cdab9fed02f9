package workspace_test

import (
	"encoding/base64"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
)

// requireRefused checks that the list, a patch and Apply agree, and that the rest can leave.
func (f *fixture) requireRefused(changes *workspace.Changes, why string, want ...string) {
	f.Helper()
	var listed []string
	for _, file := range changes.Files() {
		if file.Refused != nil {
			listed = append(listed, file.Path)
			assert.ErrorContains(f, file.Refused, why, file.Path)
		}
	}
	require.ElementsMatch(f, want, listed)
	if len(want) > 0 {
		before := f.read(f.host)
		var patch strings.Builder
		require.ElementsMatch(f, want,
			named(f.T, changes.WritePatch(f.Context(), &patch, workspace.Review{Approve: want}), workspace.ErrRefused))
		require.ElementsMatch(f, want,
			named(f.T, changes.Apply(f.Context(), workspace.Review{Approve: want}), workspace.ErrRefused))
		require.Empty(f, patch.String())
		require.Equal(f, before, f.read(f.host))
	}
	require.NoError(f, changes.Apply(f.Context(), workspace.Review{Skip: want}))
}

func TestRefusals(t *testing.T) {
	chain := files{"l41": "end"}
	for i := range 41 {
		chain[fmt.Sprint("l", i)] = fmt.Sprint(link, "l", i+1)
	}
	for name, c := range map[string]struct {
		host, guest, meanwhile files
		remove, why            string
		refused                []string
	}{
		"git's name": {
			guest: files{
				".git/hooks/pre-commit": "x", ".GIT/config": "x", "a/.git/config": "x", "b/.git": "gitdir: x",
				"git~1/x": "x", "c/.g\u200cit/x": "x", "d/.git. /x": "x", "e/.git::$INDEX_ALLOCATION/x": "x",
				`f\.git\x`: "x", "a/fine": "x", ".gitkeep": "",
			},
			why: ".git",
			refused: []string{
				".GIT", "a/.git", "b/.git", "git~1", "c/.g\u200cit", "d/.git. ", "e/.git::$INDEX_ALLOCATION", `f\.git\x`,
			},
		},
		"ways out": {
			guest: files{`..\x`: "x", ".. /x": "x", `\x`: "x", `a\b`: "x"}, why: "way out",
			refused: []string{`..\x`, ".. ", `\x`},
		},
		"left-out paths": {
			host: files{".env": "x", ".envrc": "x", "deploy": dummyKey, "d/.npmrc": "_auth=x"},
			guest: files{
				".env": "y", ".envrc": "y", "DEPLOY": "y", "d": "y", "new/.Env.": "y", ".e\u200dnv.x": "y",
				".\u017fsh/x": "y", ".sandbox-apply-x/y": "y",
			},
			why:     "left out",
			refused: []string{".env", ".envrc", "DEPLOY", "d", "new/.Env.", ".e\u200dnv.x", ".\u017fsh/x", ".sandbox-apply-x"},
		},
		"an ignored link in the way": {
			host: files{".gitignore": "/out\n", "out": link + "../canary"}, guest: files{"OUT/x": "x"}, why: "left out",
			refused: []string{"OUT"},
		},
		"collisions": {
			host:  files{"README": "x", "caf\u00e9": "x", "L": link + "../canary", "Twin": "x", "twin": "x"},
			guest: files{"readme": "y", "cafe\u0301": "y", "l/x": "y", "A": "1", "a": "2", "README./x": "3", "twin": "y"},
			why:   "cannot tell", refused: []string{"readme", "cafe\u0301", "l/x", "a", "README./x"},
		},
		"a change of case": {host: files{"Dir/File": "x"}, remove: "Dir", guest: files{"dir/file": "x"}},
		"through a new link of the host's": {
			guest: files{"d/x": "x"}, meanwhile: files{"d": link + "../canary"}, why: "through a link", refused: []string{"d/x"},
		},
		"links out": {
			guest: files{
				"up": link + "../canary", "abs": link + "/workspace/a", "d/deep": link + "../../canary",
				"lost": link + "none/../../canary", "win": link + `..\canary`, "drive": link + "C:/x",
			},
			why: "lead out", refused: []string{"up", "abs", "d/deep", "lost", "win", "drive"},
		},
		"links that stay in": {guest: files{
			"d/up": link + "..", "self": link + "self", "x": link + "y", "y": link + "x", "dangling": link + "d/none",
			"twice": link + "d/up/d/up/d",
		}},
		"two new links": {
			guest: files{"d/up": link + "..", "out": link + "d/up/../canary", "OUT2": link + "D/UP/.."}, why: "lead out",
			refused: []string{"out", "OUT2"},
		},
		"a new link and an old one": {
			host: files{"old": link + "../canary"}, guest: files{"new": link + "old/x"}, why: "lead out",
			refused: []string{"new"},
		},
		"an old link is bent": {
			host: files{"old": link + "hop/../canary", "hop": link + "d", "d/x": "x"}, guest: files{"hop": link + "."},
			why: "lead out", refused: []string{"hop"},
		},
		"an old link loses its depth": {
			host: files{"old": link + "hop/../../canary", "hop": link + "d/e", "d/e/x": "x"}, remove: "hop", why: "lead out",
			refused: []string{"hop"},
		},
		"an ignored link is bent": {
			host: files{".gitignore": "vendor\n", "vendor/old": link + "../hop/../canary"}, guest: files{"hop": link + "."},
			why: "lead out", refused: []string{"hop"},
		},
		"through an ignored link": {
			host:  files{".gitignore": "vendor\n", "vendor/out": link + "../../canary"},
			guest: files{"new": link + "vendor/out"}, why: "lead out", refused: []string{"new"},
		},
		"a link into git": {guest: files{"hooks": link + ".Git/hooks"}, why: "into .git", refused: []string{"hooks"}},
		"a link to a left-out file": {
			host: files{"deploy": dummyKey}, guest: files{"public/a": link + "../.env", "public/b": link + "../deploy"},
			why: "left out", refused: []string{"public/a", "public/b"},
		},
		"a long chain":      {guest: chain, why: "too many", refused: []string{"l0"}},
		"linked submodules": {guest: files{".gitmodules": link + "a"}, why: ".gitmodules", refused: []string{".gitmodules"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := started(t, c.host)
			canary := files{"x": "canary"}
			f.write(f.scratch+"/canary", canary)
			f.sh(f.guest, "rm -rf "+c.remove)
			f.write(f.guest, c.guest)
			f.write(f.host, c.meanwhile)
			f.requireRefused(f.changes(), c.why, c.refused...)
			assert.Equal(t, canary, f.read(f.scratch+"/canary"))
			assert.NoDirExists(t, f.host+"/.git")
		})
	}
}

func TestSkippingCannotOpenAWay(t *testing.T) {
	f := started(t, files{"d": link + "../canary", "file": "x", "hop": link + "."})
	f.sh(f.guest, "rm d file")
	f.write(f.guest, files{"d/x": "1", "file/x": "2", "hop": link + "d", "new": link + "hop/../file"})
	changes, review := f.changes(), workspace.Review{Skip: []string{"hop"}}
	assert.Equal(t, []string{"new"}, named(t, changes.Apply(t.Context(), review), workspace.ErrRefused))
	assert.Equal(t, []string{"new"}, named(t, changes.WritePatch(t.Context(), io.Discard, review), workspace.ErrRefused))

	f.write(f.host, files{"d": link + "../elsewhere"})
	assert.Equal(t, []string{"d"}, named(t, changes.Apply(t.Context(), workspace.Review{}), workspace.ErrConflict))
}

func TestSpecialAndHugeFiles(t *testing.T) {
	f := started(t, files{"replaced": "x"})
	f.sh(f.guest, "rm replaced; mkfifo pipe replaced; echo x >one; ln one two; truncate -s 100K sparse; echo end >>sparse")
	f.requireRefused(f.changes(), "not a file", "pipe", "replaced")
	assert.Equal(t, files{
		"replaced": "x", "one": "x\n", "two": "x\n", "sparse": strings.Repeat("\x00", 100<<10) + "end\n",
	}, f.read(f.host))
	assert.Equal(t, "1\n", f.sh(f.host, "stat -c %h one"))

	f.capture(workspace.Options{})
	f.sh(f.guest, "truncate -s 1T huge; rm sparse; truncate -s 100K sparse; echo end >>sparse")
	changes := f.changes()
	assert.Equal(t, []string{"added huge"}, summary(changes))
	f.requireRefused(changes, "1024 MiB", "huge")

	f.sh(f.guest, "truncate -s 1G 1 2 3 4 5")
	after := f.after()
	_, err := f.ws.Changes(t.Context(), after, workspace.Gate{})
	assert.ErrorIs(t, err, workspace.ErrLimit)
	assert.ErrorContains(t, err, string(after[:12]), "the guest's work can still be found")
}

// fanOut stores a tree with width to the power of depth copies of a node, in a few objects.
func (f *fixture) fanOut(node merkle.Node, prefix string, width, depth int) (id snapshot.ID) {
	require.NoError(f, handle.Value(f.store).Do(f.Context(), func(tx *catalog.Tx) (err error) {
		for range depth {
			children := slices.Repeat([]merkle.Node{node}, width)
			for i := range children {
				children[i].Name = fmt.Sprintf("%s%04d", prefix, i)
			}
			node, err = tx.WithChildren(merkle.Node{Mode: fs.ModeDir | 0o755}, children)
			require.NoError(f, err)
		}
		root, err := tx.PutTree(node)
		require.NoError(f, err)
		made, err := tx.Record(catalog.Manifest{Kind: snapshot.Directory, Root: root}, nil)
		id = snapshot.ID(made.ID)
		return err
	}))
	return id
}

func TestLimits(t *testing.T) {
	f := started(t, nil)
	file := merkle.Node{Mode: 0o644}
	for want, after := range map[string]snapshot.ID{
		"100000 files may change": f.fanOut(file, "", 150, 3),
		"1000000 entries":         f.fanOut(merkle.Node{Mode: fs.ModeDir}, "", 150, 3),
		"16 MiB of targets": f.fanOut(merkle.Node{
			Mode: fs.ModeSymlink, Target: strings.Repeat("./", 2000),
		}, "", 70, 2),
		"directories may have 16 MiB": f.fanOut(file, strings.Repeat("n", 250), 40, 3),
	} {
		_, err := f.ws.Changes(t.Context(), after, workspace.Gate{})
		assert.ErrorIs(t, err, workspace.ErrLimit)
		assert.ErrorContains(t, err, want)
	}
	for want, after := range map[string]snapshot.ID{
		"4000 bytes": f.fanOut(file, strings.Repeat("n", 250), 1, 200),
		"64 levels":  f.fanOut(file, "", 1, 65),
		"not a file": f.fanOut(merkle.Node{Mode: fs.ModeDevice, Major: 8}, "", 1, 1),
	} {
		changes, err := f.ws.Changes(t.Context(), after, workspace.Gate{})
		require.NoError(t, err)
		require.Len(t, changes.Files(), 1)
		assert.ErrorContains(t, changes.Apply(t.Context(), workspace.Review{}), want)
	}
}

func TestSecrets(t *testing.T) {
	const secret = "dummy-0123456789"
	f := started(t, files{"had": secret + "\n"})
	f.write(f.guest, files{
		"plain": "key=" + secret, "encoded": base64.StdEncoding.EncodeToString([]byte("x" + secret)),
		"wide":                strings.Join(strings.Split(secret+"\n", ""), "\x00"),
		"in-" + secret + "/x": "1", "link": link + secret, "clean": "2", "late": strings.Repeat("x", 4<<20-5) + secret,
	})
	gate := workspace.Gate{Secrets: map[string][]string{"TOKEN": {"another-value", secret}, "UNSET": {""}}}
	changes := f.changesThrough(gate)
	assert.NotContains(t, fmt.Sprint(changes.Files(), changes.Apply(t.Context(), workspace.Review{})), secret)
	f.requireRefused(changes, `secret "TOKEN"`, "plain", "encoded", "wide", "in-***/x", "link", "late")

	f.capture(workspace.Options{})
	f.write(f.guest, files{"had": "cleaned\n"})
	changes = f.changesThrough(gate)
	assert.ErrorContains(t, changes.WritePatch(t.Context(), io.Discard, workspace.Review{}),
		"a patch would show the secret")
	assert.NoError(t, changes.Apply(t.Context(), workspace.Review{}))
}

func TestFilesThatRunByThemselvesNeedApproval(t *testing.T) {
	f := newFixture(t)
	f.commit(f.host, files{
		".circleci/config.yml": "removed", ".travis.yml": "renamed", "scripts/check": "1", ".envrc": link + "hop",
		"hop": link + "scripts/env", "scripts/env": "2",
		".vscode": link + "editor", "editor/tasks.json": link + "../tasks", "tasks": "3",
	})
	f.sh(f.host,
		"git config core.hooksPath tools/hooks; git config include.path ../shared.inc; "+
			"ln -s ../../scripts/check .git/hooks/pre-push")
	f.capture(workspace.Options{})
	runs := files{
		"sub/.envrc": "a", ".gitmodules": "b", ".GitHub/workflows/ci.yml": "c", ".husky./pre-commit": "d",
		"Jenkinsfile": "e", ".idea": link + "editor", "GITMOD~1": "f",
		"tools/hooks/pre-commit": "g", "shared.inc": "h", "scripts/check": "i", "scripts/env": "j",
		"hop": link + "scripts/other", "editor/settings.json": "k", "tasks": "l",
		"bare/HEAD": "m", "bare/config": "n", "bare/objects/x": "o", "scripts/other": "p",
	}
	f.write(f.guest, runs)
	f.write(f.guest, files{"scripts/plain": "p", "tools/other": "q", "README.md": "r"})
	f.sh(f.guest, "rm -r .circleci; mv .travis.yml harmless")
	changes, want := f.changes(), append(slices.Collect(maps.Keys(runs)), ".circleci/config.yml", "harmless")

	for _, file := range changes.Files() {
		assert.Equal(t, slices.Contains(want, file.Path), file.NeedsApproval, file.Path)
	}
	review := workspace.Review{Approve: []string{".", "tools"}}
	assert.ElementsMatch(t, want,
		named(t, changes.WritePatch(t.Context(), io.Discard, review), workspace.ErrNeedsApproval))
	assert.ElementsMatch(t, want, named(t, changes.Apply(t.Context(), review), workspace.ErrNeedsApproval))

	require.NoError(t, os.RemoveAll(f.guest+"/tools"))
	f.write(f.guest, files{"tools": link + "scripts"})
	assert.Contains(t, named(t, f.changes().Apply(t.Context(), workspace.Review{}), workspace.ErrNeedsApproval), "tools",
		"a link above the hooks")

	require.NoError(t, changes.Apply(t.Context(), workspace.Review{Approve: want}))
	assert.Equal(t, "g", f.read(f.host)["tools/hooks/pre-commit"])
}
