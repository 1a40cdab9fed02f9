package workspace_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandbox/sandbox/workspace"
)

func TestApprovalReachesWhatRunsIndirectly(t *testing.T) {
	for name, c := range map[string]struct {
		host, guest     files
		settings, moves string
		want            []string
	}{
		"behind a new link": {
			host:  files{"notes/old": link + "../far", "far": "1"},
			guest: files{".vscode": link + "hop", "hop": link + "notes", "notes/tasks.json": "2", "far": "3"},
			want:  []string{".vscode", "far", "hop", "notes/tasks.json"},
		},
		"behind a link in an ignored directory": {
			host: files{
				".gitignore": ".vscode\nvendor\n", ".vscode/tasks.json": link + "../tasks", "tasks": "1",
				"vendor/lib": link + "../plain",
			},
			guest: files{"tasks": "2"}, want: []string{"tasks"},
		},
		"a bare repository whose HEAD may stay": {
			host:  files{"bare/HEAD": "ref: refs/heads/main\n", "bare/config": "1", "bare/refs/x": "2"},
			moves: "mv bare/HEAD moved", guest: files{"bare/config": "3"}, want: []string{"bare/config", "moved"},
		},
		"programs that git's settings name": {
			host: files{"strip.py": "1", "tools/watch": "2"},
			settings: `git config filter.strip.clean 'python3 "strip.py" . %f'; git config core.fsmonitor 'tools/watch --quick'
				git config diff.x.textconv '"$(git rev-parse --show-toplevel)"/tools/show'; git config core.editor plain`,
			guest: files{"strip.py": "3", "tools/watch": "4", "tools/show": "5"},
			want:  []string{"strip.py", "tools/show", "tools/watch"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.commit(f.host, c.host)
			f.sh(f.host, c.settings)
			f.capture(workspace.Options{})
			f.sh(f.guest, c.moves)
			f.write(f.guest, c.guest)
			f.write(f.guest, files{"plain": "runs nowhere"})
			assert.Equal(t, c.want, named(t, f.changes().Apply(t.Context(), workspace.Review{}), workspace.ErrNeedsApproval))
		})
	}
}

func TestFixingWhitespaceDoesNotBendALink(t *testing.T) {
	f := newFixture(t)
	f.commit(f.host, files{"changed": link + "a"})
	f.capture(workspace.Options{})
	f.write(f.guest, files{"out": link + "..\t", "changed": link + ".git\t", "space": link + "a "})
	f.write(f.scratch, files{"changes.patch": f.patch(f.changes(), workspace.Review{})})
	f.sh(f.host, "git apply --whitespace=fix ../changes.patch")
	assert.Equal(t, f.read(f.guest), f.read(f.host))
}

func TestUncoveringAnIgnoredFileNeedsApproval(t *testing.T) {
	const patterns = "secrets.yml\nout/\nunused\n"
	for script, want := range map[string]string{
		"echo out/ >.gitignore":                   ".gitignore",
		"echo secrets.yml >.gitignore":            ".gitignore",
		"rm .gitignore":                           ".gitignore",
		"mv .gitignore x":                         "x",
		"echo '!*.yml' >app/.gitignore":           "app/.gitignore",
		"echo '!unused' >app/.gitignore":          "",
		"printf '*.yml\\nout\\nx\\n' >.gitignore": "",
	} {
		f := newFixture(t)
		f.commit(f.host, files{"app/out/tracked": "x"})
		f.write(f.host, files{".gitignore": patterns, "app/secrets.yml": "x", "app/out/token": "x"})
		f.capture(workspace.Options{})
		f.sh(f.guest, script)
		if err := f.changes().Apply(t.Context(), workspace.Review{}); want == "" {
			assert.NoError(t, err, script)
		} else if assert.ErrorContains(t, err, "no longer ignore", script) {
			assert.Equal(t, []string{want}, named(t, err, workspace.ErrNeedsApproval), script)
		}
	}
}
