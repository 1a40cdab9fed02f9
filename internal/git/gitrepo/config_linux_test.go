package gitrepo

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/gittest"
)

func TestConfigReadsAsInGit(t *testing.T) {
	home := gittest.Isolate(t)
	top := filepath.Join(home, "work", "repo")
	gittest.Shell(t, home, "git init -q -b topic/x work/repo")
	for name, text := range map[string]string{
		".gitconfig": "\ufeff[Test] plain = a b  # note\r\n\tQuoted = \" a;b \"\r\n" +
			"\tlong = a\\\r\nb\r\n\tescaped = a\\tb\\\\\\\"\r\n\tflag\r\n; note\r\n" +
			"[test \"Sub.\\\"x\"]\r\nkey=1\r\n[include]\npath = ~/always\n" +
			"[includeIf \"gitdir:~/work/\"]\npath = here\n[includeIf \"gitdir/i:REPO/\"]\npath = anycase\n" +
			"[includeIf \"onbranch:topic/\"]\npath = branch\n[includeIf \"gitdir:./other/\"]\npath = never\n",
		"always": "[test]\nalways = 1", "here": "[test]\nhere = 1", "anycase": "[test]\nanycase = 1",
		"branch": "[test]\nbranch = 1", "never": "[test]\nnever = 1",
	} {
		require.NoError(t, os.WriteFile(filepath.Join(home, name), []byte(text), 0o644))
	}
	want := map[string]string{}
	for entry := range strings.SplitSeq(strings.TrimSuffix(gittest.Shell(t, top, "git config -z --list"), "\x00"),
		"\x00") {
		key, value, hasValue := strings.Cut(entry, "\n")
		want[key] = value
		if !hasValue {
			want[key] = "true"
		}
	}
	repo, err := At(top)
	require.NoError(t, err)
	assert.Equal(t, want, repo.config.values)
	assert.Contains(t, repo.AutorunPaths(), filepath.Join(home, "never"), "another branch or place could bring it in")

	require.NoError(t, os.WriteFile(filepath.Join(home, "always"), []byte("[include]\npath = always"), 0o644))
	_, err = At(top)
	assert.ErrorContains(t, err, "more than 10 deep")
}

func TestRemotesLoseTheirCredentials(t *testing.T) {
	for url, want := range map[string]string{
		"https://git.test/r": "https://git.test/r", "https://dummy@git.test/r": "https://git.test/r",
		"https://me:du@m/my@git.test/r":          "https://git.test/r",
		"https://git.test/r?private_token=dummy": "https://git.test/r", "git@git.test:a/r.git": "git@git.test:a/r.git",
		"../r":                "../r",
		"me:dummy@git.test:r": "", "ext::helper --key dummy": "", "helper::https://dummy@git.test": "",
	} {
		if want != "" {
			want = "[remote \"origin\"]\n\turl = \"" + want + "\"\n"
		}
		repo := Repo{config: config{own: []setting{{"remote.origin.url", url}, {"remote.origin.proxy", "dummy"}}}}
		assert.Equal(t, want, repo.remotes(), url)
	}
}

func TestSplitIndexWithManyRemovals(t *testing.T) {
	gittest.Isolate(t)
	top := t.TempDir()
	listed := gittest.Shell(t, top, `git init -q; git config splitIndex.maxPercentChange 100
		touch $(seq 1000 1400); git add .
		git update-index --split-index; git rm -q --cached $(seq 1060 1270) 1399; git ls-files`)
	repo, err := At(top)
	require.NoError(t, err)
	tracked, err := repo.Tracked()
	require.NoError(t, err)
	want := map[string]bool{}
	for name := range strings.FieldsSeq(listed) {
		want[name] = true
	}
	assert.Equal(t, want, tracked)
}
