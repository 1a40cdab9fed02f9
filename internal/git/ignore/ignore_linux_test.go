package ignore_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/sandbox/sandbox/internal/git/ignore"
	"github.com/sandbox/sandbox/internal/testutil/gittest"
)

func TestAgreesWithGit(t *testing.T) {
	gittest.Isolate(t)
	gittest.FixSeed(t)
	dir := t.TempDir()
	var paths []string
	for _, parent := range []string{"", "a/", "a/b/", "b/", "b/a/a/"} {
		require.NoError(t, os.MkdirAll(filepath.Join(dir, parent), 0o755))
		for _, name := range []string{"ab", "c", "C", "a.1", "c ", "#c", "!c", "*", "]", "-"} {
			paths = append(paths, parent+name)
			require.NoError(t, os.WriteFile(filepath.Join(dir, parent+name), nil, 0o644))
		}
	}
	gittest.Shell(t, dir, "git init -q")

	part := rapid.SampledFrom([]string{
		"a", "b", "c", "*", "**", "?", "a*", "*b", "*.?", "c ", `c\ `, `\#c`, "#c", `\!c`, `\*`, "[a-c]", "[!a]",
		"[^a-b]*", "[]]", "[a-]", "[[:upper:]]", "*[[:digit:]]", "[a", `c\`,
	})
	line := rapid.Custom(func(t *rapid.T) string {
		return rapid.SampledFrom([]string{"", "", "!", "/", "!/"}).Draw(t,
			"start") + strings.Join(rapid.SliceOfN(part, 1, 3).Draw(t, "parts"), "/") +
			rapid.SampledFrom([]string{"\n", "\r\n", "/\n"}).Draw(t, "end")
	})
	rapid.Check(t, func(t *rapid.T) {
		text := strings.Join(rapid.SliceOfN(line, 1, 5).Draw(t, "lines"), "")
		require.NoError(t, os.WriteFile(filepath.Join(dir, ".git/info/exclude"), []byte(text), 0o644))
		want := strings.FieldsFunc(gittest.Shell(t, dir, "git ls-files -oz --exclude-standard"),
			func(r rune) bool { return r == 0 })
		list := ignore.Parse(text, false)
		require.ElementsMatch(t, want, slices.DeleteFunc(slices.Clone(paths), func(path string) bool {
			return list.Covers(path, false)
		}))
	})
}

func TestAnyCase(t *testing.T) {
	assert.True(t, ignore.Parse("\ufeffBuild/\r\n", true).Covers("bUILD/x", false))
	assert.False(t, ignore.Parse("Build/", false).Covers("build/x", false))
}

func TestSlashesThatAreNotPlain(t *testing.T) {
	assert.True(t, ignore.Parse("[a/b]", false).Covers("b", false))
	assert.True(t, ignore.Parse(`a\/b`, false).Covers("a/b", false))
}

func TestManyWildcardsEnd(t *testing.T) {
	list := ignore.Parse(strings.Repeat("*a", 50)+"b\n"+strings.Repeat("**/a/", 50)+"b", false)
	assert.False(t, list.Covers(strings.Repeat("a/", 100)+strings.Repeat("a", 200), false))
}

func TestCheck(t *testing.T) {
	for _, line := range []string{"a", "/a/", "!a", "**/[a-c]*", `\#a`} {
		assert.NoError(t, ignore.Check(line), line)
	}
	for _, line := range []string{"", " ", "#a", "a\nb", "./a", "a//b", "../a", "/", "[a", "[[:none:]]", `a\`} {
		assert.Error(t, ignore.Check(line), line)
	}
}

func TestUnanchored(t *testing.T) {
	assert.Equal(t, "*.o\nout/\n**/a/b\n!x.o\n", ignore.Unanchored("\ufeff*.o\r\n# note\n/top\nout/\na/b\n**/a/b\n!x.o"))
}
