package workspace

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestFoldName(t *testing.T) {
	for a, b := range map[string]string{
		"README": "readme. ", "\u00c9": "e\u0301", "\u212a": "k", "\u0130": "I\u0307", "a\ufeffb": "ab",
		"stra\u00dfe": "STRASSE", "A\xff": "a\xff",
	} {
		assert.Equal(t, foldName(a), foldName(b), "%q and %q", a, b)
	}
	for a, b := range map[string]string{"12:00": "12:01", "a\xfe": "a\xff", "e": "\u00e9", ".a": "a"} {
		assert.NotEqual(t, foldName(a), foldName(b), "%q and %q", a, b)
	}
}

func TestMayBeGitDir(t *testing.T) {
	for path, want := range map[string]bool{
		"a/.Git/b": true, ".g\u0131t": true, "\u202a.git": true, "GIT~1 .": true, `a\.git:x`: true, ".github": false,
		"a.git": false, "git": false, ".git\xff": false,
	} {
		assert.Equal(t, want, mayBeGitDir(path), "%q", path)
	}
}

func TestMayBeShortName(t *testing.T) {
	for path, want := range map[string]bool{
		"VSCODE~1/tasks.json": true, "a/TRAVIS~2.YML": true, "notes.txt~": false, "file.c.~1~": false,
	} {
		assert.Equal(t, want, mayBeShortName(path), path)
	}
}

func TestAPlainPathFoldsOnlyItsCase(t *testing.T) {
	random := rand.New(rand.NewPCG(24, 3))
	for range 20_000 {
		parts := make([]string, random.IntN(7))
		for i := range parts {
			parts[i] = []string{"a", "B", ".", "/", " ", ":", `\`, "\u200c", "~"}[random.IntN(9)]
		}
		path := strings.Join(parts, "")
		assert.Equal(t, foldPath(path+"/"), foldPath(path), "%q", path) // with a final slash, no path is plain
	}
}
