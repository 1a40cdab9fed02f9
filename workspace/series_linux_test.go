package workspace_test

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/workspace"
)

const uncommitted = "Work that was not committed"

// writeCommits returns the series of a guest whose gate knows a secret.
func (f *fixture) writeCommits(secret string, r workspace.Review) (string, error) {
	var series strings.Builder
	changes := f.changesThrough(workspace.Gate{Secrets: map[string][]string{"KEY": {secret}}})
	err := changes.WriteCommits(f.Context(), &series, r)
	return series.String(), err
}

// commitAs has the guest commit a change with an author and a message that git commit might not allow.
func (f *fixture) commitAs(author, message string) {
	f.write(f.scratch, files{"rest": fmt.Sprintf("author %[1]s 1 +0000\ncommitter %[1]s 1 +0000\n\n%s", author, message)})
	f.sh(f.guest, `echo more >>a; git add a
		{ echo tree $(git write-tree); echo parent $(git rev-parse HEAD); cat '`+f.scratch+`/rest'; } |
			git hash-object -t commit -w --literally --stdin | xargs git update-ref HEAD`)
}

func TestGitAmTakesOrdinaryHistories(t *testing.T) {
	const rebase = `git checkout -qb topic; git mv Dir/b Dir/c; git commit -qm move; git checkout -q main
		echo 3 >>a; git commit -qam edit; git checkout -q topic; git rebase -q main; git gc -q`
	const bigPack = `for n in 1 2; do head -c 2000000 /dev/urandom >big$n; done; mkdir many
		(cd many; seq 300 | split -l 1 -a 3); git add -A; git commit -qm big; echo 1 >>big1; git commit -qam more; git gc -q`
	const dos = `printf '3\r\n' >>a; git mv Dir/b Dir/c; git commit -qam edit; printf '4\r\n' | tee -a a >>z`
	const toDOS = "git config core.autocrlf true; rm a z Dir/b; git checkout -q ."
	for name, c := range map[string]struct {
		init, host, guest string
		want              []string
	}{
		"a rebase":           {guest: rebase, want: []string{"edit", "move"}},
		"SHA-256":            {init: "--object-format=sha256", guest: rebase, want: []string{"edit", "move"}},
		"a big pack":         {guest: bigPack, want: []string{"big", "more"}},
		"a directory's case": {guest: "git mv Dir dir; git commit -qm case", want: []string{"case"}},
		"converted endings":  {host: toDOS, guest: dos, want: []string{"edit", uncommitted}},
	} {
		for _, history := range []bool{false, true} {
			t.Run(fmt.Sprint(name, " ", history), func(t *testing.T) {
				f := newFixture(t)
				f.sh(f.host, "git init -q -b main "+c.init)
				f.commit(f.host, files{"a": "1\n2\n", "Dir/b": "b\n", "z": "z\n"})
				f.sh(f.host, c.host)
				f.capture(workspace.Options{History: history})
				f.sh(f.guest, c.guest)
				require.Equal(t, c.want, f.am(workspace.Review{}))
				assert.True(t, assert.ObjectsAreEqual(f.read(f.guest), f.read(f.host)))
				assert.NotContains(t, f.sh(f.host, "git ls-files --eol"), "i/crlf")
			})
		}
	}
}

func TestCommitsOfASubdirectory(t *testing.T) {
	f := newFixture(t)
	f.commit(f.host, files{"a": "top\n", "sub/a": "1\n"})
	f.sh(f.host, "git config core.autocrlf true; rm sub/a; git checkout -q .")
	top := f.host
	f.host += "/sub"
	f.capture(workspace.Options{})
	f.sh(f.guest, `printf '2\r\n' >>a; git commit -qam edit`)
	assert.Equal(t, []string{"edit"}, f.am(workspace.Review{}))
	assert.Equal(t, files{"a": "top\n", "sub/a": "1\r\n2\r\n"}, f.read(top))
}

// git am runs hooks between commits, so an approval must not let out a version that Files does not show.
func TestAnApprovalCoversOnlyTheListedVersion(t *testing.T) {
	f := inRepository(t, files{"a": "1\n"}, workspace.Options{})
	f.sh(f.guest, `mkdir .githooks
		for text in unseen listed; do echo $text >.githooks/post-applypatch; echo 1 >>a; git add -A; git commit -qm edit; done`)
	review := workspace.Review{Approve: []string{".githooks/post-applypatch"}}
	assert.Equal(t, []string{"edit", "edit"}, f.am(review))
	assert.NotContains(t, f.sh(f.host, "git log -p"), "unseen")
	assert.Equal(t, f.read(f.guest), f.read(f.host))
}

func TestASeriesNeedsTheApprovalsOfThePatch(t *testing.T) {
	f := inRepository(t, files{"a": "1\n"}, workspace.Options{})
	f.sh(f.guest, "mkdir d; echo 1 >d/HEAD; echo 2 >d/config; git add -A; git commit -qm bare")
	review := workspace.Review{Skip: []string{"d/HEAD"}}
	require.ErrorIs(t, f.changes().WritePatch(t.Context(), new(strings.Builder), review), workspace.ErrNeedsApproval)
	require.ErrorIs(t, f.changes().WriteCommits(t.Context(), new(strings.Builder), review), workspace.ErrNeedsApproval)
}

func TestASkippedRenameIsInNoCommit(t *testing.T) {
	for _, skipped := range []string{"a", "b"} {
		f := inRepository(t, files{"a": "1\n"}, workspace.Options{})
		f.sh(f.guest, "git mv a b; git commit -qm move")
		assert.Empty(t, f.am(workspace.Review{Skip: []string{skipped}}))
	}
}

func TestAnyAuthorGetsThroughGitAm(t *testing.T) {
	f := inRepository(t, files{"a": "1\n"}, workspace.Options{})
	authors := []string{
		"A <=?UTF-8?q?=1B[2J=0Aa?=@example.test>", "A <=?none?q?a?=@example.test>", " <>", "... <root>",
		`A <"(a@example.test>`, "Me @ Home <me@example.test>",
	}
	for _, author := range authors {
		f.commitAs(author, "subject\n")
	}
	f.commitAs("A <a@example.test>", "")
	f.commitAs("A <a@example.test>", "subject\n\nkept\n- - - >8 - - -\nrest\n")
	f.sh(f.host, "git config mailinfo.scissors true")
	f.am(workspace.Review{})
	assert.Equal(t, f.read(f.guest), f.read(f.host))
	log := f.sh(f.host, "git log --format='%an <%ae> %B'")
	assert.NotContains(t, log, "\x1b")
	assert.Contains(t, log, "<me@example.test>")
	assert.Contains(t, log, "kept")
}

func TestAMailIsScannedAsItIsWritten(t *testing.T) {
	for secret, commit := range map[string][2]string{
		"dummy-secret-value":  {"A <dummy-secret -value@example.test>", "subject"},
		"dummy secret value":  {"A <a@example.test>", "dummy secret\nvalue"},
		"dummy\nsecret\nline": {"A <a@example.test>", "subject\n\ndummy\r\nsecret\r\nline"},
	} {
		f := inRepository(t, files{"a": "1\n"}, workspace.Options{})
		f.commitAs(commit[0], commit[1])
		series, err := f.writeCommits(secret, workspace.Review{})
		assert.ErrorIs(t, err, workspace.ErrRefused, secret)
		assert.Empty(t, series)
	}
}

func TestACommitCannotChooseItsID(t *testing.T) {
	secret := strings.Repeat("ab", 20)
	f := inRepository(t, files{"a": "1\n"}, workspace.Options{})
	f.sh(f.guest, fmt.Sprintf(`echo 2 >a; git commit -qam two; cd .git; mkdir -p objects/ab
		cp objects/$(git rev-parse HEAD | sed 's|..|&/|') objects/ab/%s; echo %s >HEAD`, secret[2:], secret))
	series, err := f.writeCommits(secret, workspace.Review{})
	assert.ErrorContains(t, err, "is damaged")
	assert.Empty(t, series)
}

func TestACommittedPathThatNoFileCanHaveIsRefused(t *testing.T) {
	for _, name := range []string{strings.Repeat("n", 5000), strings.Repeat("n", 1100), strings.Repeat("d/", 200) + "x"} {
		f := inRepository(t, files{"a": "1\n"}, workspace.Options{})
		f.sh(f.guest, "git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:a),"+name+"; git commit -qm odd 2>&1")
		_, err := f.writeCommits("dummy-secret-value", workspace.Review{})
		assert.ErrorIs(t, err, workspace.ErrRefused, len(name))
	}
}

func TestTheMessagesOfASeriesAreBounded(t *testing.T) {
	f := inRepository(t, files{"a": "1\n"}, workspace.Options{})
	f.sh(f.guest, `head -c 1000000 /dev/zero | tr '\0' m >.git/long
		for n in $(seq 18); do git commit -q --allow-empty -F .git/long; done`)
	assert.ErrorIs(t, f.changes().WriteCommits(t.Context(), new(strings.Builder), workspace.Review{}), workspace.ErrLimit)
}

func TestASeriesEditsALargeDirectory(t *testing.T) {
	f := newFixture(t)
	f.sh(f.host, "seq 1000 | split -l 1 -a 3")
	f.commit(f.host, nil)
	f.capture(workspace.Options{})
	f.sh(f.guest, "for name in x*; do echo more >>$name; done; git commit -qam all")
	assert.Equal(t, []string{"all"}, f.am(workspace.Review{}))
}

func TestManyPacksShareOneCache(t *testing.T) {
	f := inRepository(t, files{"a": "1\n"}, workspace.Options{})
	f.sh(f.guest, `echo 2 >a; git commit -qam two; git gc -q; cd .git/objects/pack
		{ printf '\377tOc\0\0\0\2'; head -c 1020 /dev/zero; printf '\0\2\0\0'; head -c 3000000 /dev/urandom; } >index
		for n in $(seq 500); do ln index $n.idx; : >$n.pack; done`)
	changes := f.changes()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	require.NoError(t, changes.WriteCommits(t.Context(), new(strings.Builder), workspace.Review{}))
	runtime.ReadMemStats(&after)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(200<<20))
}

func TestHistoryBoundsTheAttributesThatItTries(t *testing.T) {
	f := newFixture(t)
	f.commit(f.host, files{".gitattributes": strings.Repeat("*.x ident\n", 10_001)})
	_, err := workspace.Capture(t.Context(), f.store, f.host, workspace.Options{History: true})
	assert.ErrorIs(t, err, workspace.ErrLimit)
}
