package workspace_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/workspace"
)

// inRepository is a fixture whose guest has a copy of a clean repository.
func inRepository(t *testing.T, tree files, opts workspace.Options) *fixture {
	f := newFixture(t)
	f.commit(f.host, tree)
	f.capture(opts)
	return f
}

// am gives the guest's commits to git on the host, and returns the subjects of those that it made.
func (f *fixture) am(r workspace.Review) []string {
	f.Helper()
	var series strings.Builder
	require.NoError(f, f.changes().WriteCommits(f.Context(), &series, r))
	if series.Len() == 0 {
		return nil
	}
	f.write(f.scratch, files{"series": series.String()})
	log := f.sh(f.host, fmt.Sprintf(
		"before=$(git rev-parse HEAD); git am -q '%s/series' >/dev/null 2>&1; git log --reverse --format=%%s $before..", f.scratch))
	return strings.Split(strings.TrimSpace(log), "\n")
}

func TestCommitsComeOutAsGitMadeThem(t *testing.T) {
	for _, packing := range []string{"true", "git gc -q --aggressive", "git -c repack.useDeltaBaseOffset=false gc -q"} {
		f := inRepository(t, files{"old": "text\nthat\nmoves\n", "dos": "a=1\r\nb\r\n"}, workspace.Options{})
		f.sh(f.guest, `seq 3000 >long; git mv old new; git add -A
			git commit -qm 'Größe first' -m 'Why, at length.' --author 'Zoë "Z" O\Neil <zoe@example.test>' --date '1700000000 +0530'
			echo 1 >>long; printf 'a=3D\r\nb\r\n' >dos; printf '\0\1' >binary; ln -s new link; git add -A; git commit -qm second
			git commit -q --allow-empty -m empty
			git checkout -qb side; echo 2 >>long; git commit -qam aside; git checkout -q -; git merge -q --no-ff -m merged side
			chmod +x new; `+packing)
		assert.Equal(t, []string{"Größe first", "second", "merged", "Work that was not committed"}, f.am(workspace.Review{}))
		assert.Equal(t, f.read(f.guest), f.read(f.host))
		const show = "git log -1 --grep first --format='%an <%ae> %ai%n%B'"
		assert.Equal(t, f.sh(f.guest, show), f.sh(f.host, show))
	}
}

func TestAMessageCarriesNoPatch(t *testing.T) {
	f := inRepository(t, files{"a": "1\n"}, workspace.Options{})
	const patch = "diff --git a/evil b/evil\nnew file mode 100644\n--- /dev/null\n+++ b/evil\n@@ -0,0 +1 @@\n+x\n"
	for i, message := range []string{
		"subject\n\n" + patch,
		"subject\n\nFrom: Another <another@example.test>\n\nFrom 0 Mon Sep 17 00:00:00 2001\nSubject: x\n\n---\n" + patch,
		"=?UTF-8?q?a=0A=0A---=0Adiff_--git_a/evil_b/evil=0Anew_file_mode_100644=0A?=\n\nsays \x1b[2J\r" + patch,
	} {
		f.write(f.scratch, files{"message": message})
		f.sh(f.guest, fmt.Sprintf("echo %d >a; git commit -qaF %s/message --cleanup=verbatim", i+2, f.scratch))
	}
	assert.Len(t, f.am(workspace.Review{}), 3)
	assert.Equal(t, files{"a": "4\n"}, f.read(f.host))
	log := f.sh(f.host, "git log --format='%ae %B'")
	assert.NotContains(t, log, "another@example.test subject")
	assert.NotContains(t, log, "\x1b")
}

func TestEveryCommitIsReviewed(t *testing.T) {
	const secret = "dummy-secret-value"
	for script, want := range map[string]error{
		"echo " + secret + " >x":             workspace.ErrRefused,
		"ln -s /etc x":                       workspace.ErrRefused,
		"echo A=1 >.env":                     workspace.ErrRefused,
		"mkdir .github; echo run >.github/x": workspace.ErrNeedsApproval,
		"ln -s . d; git add d; git commit -qm d; ln -s d/.. x":       workspace.ErrRefused,
		"touch y; git add y; git commit -qm " + secret + "; touch x": workspace.ErrRefused,
	} {
		f := inRepository(t, files{"a": "1"}, workspace.Options{})
		f.sh(f.guest, script+"; git add -A; git commit -qm add; git rm -rqf .; printf 1 >a; git add a; git commit -qm undo")
		changes := f.changesThrough(workspace.Gate{Secrets: map[string][]string{"KEY": {secret}}})
		require.Empty(t, changes.Files())
		var series strings.Builder
		err := changes.WriteCommits(t.Context(), &series, workspace.Review{})
		require.ErrorIs(t, err, want, script)
		assert.NotContains(t, err.Error(), secret)
		assert.Empty(t, series.String())
	}

	f := inRepository(t, files{"a": "1"}, workspace.Options{})
	f.sh(f.guest, "echo 2 | tee a .envrc skipped; git add -A; git commit -qm one; echo 3 >a; git commit -qam two")
	var decided []string
	gate := workspace.Gate{Decide: func(_ context.Context, _ string, file workspace.File, _ error) error {
		decided = append(decided, file.Path[:min(len(file.Path), 12)])
		return nil
	}}
	review := workspace.Review{Approve: []string{".envrc"}, Skip: []string{"skipped"}}
	require.NoError(t, f.changesThrough(gate).WriteCommits(t.Context(), new(strings.Builder), review))
	assert.Equal(t, []string{".envrc", "a", ".git/commits", "a", ".git/commits"}, decided)
	f.am(review)
	assert.Equal(t, files{"a": "3\n", ".envrc": "2\n"}, f.read(f.host))
}

func TestCommitsOverSeveralTurns(t *testing.T) {
	f := inRepository(t, files{"a": "0\n", "b": "0\n"}, workspace.Options{})
	f.sh(f.guest, "for n in 1 2; do echo $n | tee a >b; git commit -qam $n; done")
	assert.Equal(t, []string{"1", "2"}, f.am(workspace.Review{}))
	assert.Empty(t, f.update())
	f.commit(f.host, files{"b": "the host's\n"})
	assert.Empty(t, f.update())
	assert.Empty(t, f.am(workspace.Review{}))

	f.sh(f.guest, "echo 3 >a; git commit -qam 3; echo 4 | tee a >>b; git commit -qam 4")
	assert.Equal(t, []string{"3", "4"}, f.am(workspace.Review{}))
	assert.Equal(t, files{"a": "4\n", "b": "the host's\n4\n"}, f.read(f.host))
}

// Files, links and directories take each other's places, and the guest rewrites its history.
func TestASeriesAddsUpToTheGuestsFiles(t *testing.T) {
	random := rand.New(rand.NewPCG(24, 2))
	steps := []string{
		"rm -rf a; echo $N >a", "rm -rf a; mkdir a; echo $N >a/x", "rm -rf a; ln -s b a", "rm -rf a", "echo $N >>b",
		"rm -rf c; mv b c; echo $N >b", "git add -A; git commit -qm $N", "git add -A; git commit -qm $N",
		"git add -A; git commit -q --amend -m $N", "git reset -q HEAD~", "git stash -q",
	}
	for round := range 12 {
		f := inRepository(t, files{"a": "a\n", "b": "b\n"}, workspace.Options{History: round%2 == 0})
		lines := []string{"set +e; exec >/dev/null 2>&1"}
		for n := range 12 {
			lines = append(lines, fmt.Sprintf("N=%d; %s", n, steps[random.IntN(len(steps))]))
		}
		script := strings.Join(lines, "\n")
		f.sh(f.guest, script+"; true")
		f.am(workspace.Review{})
		require.Equal(t, f.read(f.guest), f.read(f.host), script)
	}
}

func TestADamagedRepositoryCostsOnlyTheSeries(t *testing.T) {
	f := inRepository(t, files{"a": "1\n"}, workspace.Options{})
	f.sh(f.guest, `echo 2 >a; git commit -qam two; f=.git/objects/$(git rev-parse HEAD:a | sed 's|..|&/|'); rm -f $f; echo x >$f`)
	assert.ErrorContains(t, f.changes().WriteCommits(t.Context(), new(strings.Builder), workspace.Review{}), "is damaged")
	assert.Contains(t, f.patch(f.changes(), workspace.Review{}), "+2")
	f.sh(f.guest, "rm -rf .git")
	assert.Equal(t, []string{"Work that was not committed"}, f.am(workspace.Review{}))
}

func TestHistoryShowsACleanCheckoutAsItIs(t *testing.T) {
	for name, script := range map[string]string{
		"packed":       "git gc -q",
		"sparse":       "git sparse-checkout set d",
		"sparse index": "git sparse-checkout set --sparse-index d",
		"autocrlf":     "git config core.autocrlf true; rm a d/b; git checkout -q .",
		"attributes":   "echo '* text eol=crlf' >.gitattributes; git add .; git commit -qm eol; rm a d/b; git checkout -q .",
		"a filter": `git config filter.lfs.clean 'tr a-z A-Z'; echo '*.bin filter=lfs' >.gitattributes
			echo large >d/x.bin; git add .; git commit -qm large`,
		"no modes":    "git config core.filemode false; chmod +x a",
		"left out":    "echo A=1 >.env; git add .; git commit -qm env",
		"a submodule": "git clone -q . ../inner; git submodule -q add ../inner inner; git commit -qm inner",
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.commit(f.host, files{"a": "1\n2\n", "d/b": "1\n", "e/c": "1\n"})
			f.sh(f.host, script)
			require.Empty(t, f.sh(f.host, "git status --porcelain"))
			f.capture(workspace.Options{History: true})
			f.requireClean()
			assert.Equal(t, f.sh(f.host, "git rev-parse HEAD"), f.sh(f.guest, "git rev-parse HEAD"))

			f.sh(f.guest, "sed -i s/2/3/ a; git add -A; git commit -qm edit")
			assert.Equal(t, "1\t1\ta\n", f.sh(f.guest, "git show --numstat --format="))
			assert.Equal(t, []string{"edit"}, f.am(workspace.Review{}))
			assert.Equal(t, f.sh(f.guest, "git rev-parse HEAD^{tree}"), f.sh(f.host, "git rev-parse HEAD^{tree}"))

			f.write(f.host, files{"d/new": "x\n"})
			f.capture(workspace.Options{History: true})
			f.requireClean()
			assert.Equal(t, "1\t0\td/new\n", f.sh(f.guest, "git show --numstat --format="))
		})
	}
}
