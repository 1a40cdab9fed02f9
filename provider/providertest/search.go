package providertest

import (
	"fmt"
	"io/fs"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
)

var searchCases = []testCase{newCase("NamesAndLinesAreFoundWithNothingInTheImage", searchFiles)}

func searchFiles(e *env) {
	b := e.createDefault()
	for name, text := range map[string]string{
		".git/config": "needle", ".gitignore": "built/\n*.log\n", "built/a.go": "needle", "run.log": "needle",
		"main.go": "one\r\nneedle\r\nthree\r\nfour\r\n", "binary.go": "needle\x00", "README.md": "Needle",
		"sub/.gitignore": "!kept.log\n", "sub/kept.log": "needle", "sub/other.log": "needle", "sub/deep/b.go": "a needle",
	} {
		b.write("/tmp/top/"+name, text)
	}
	require.NoError(e, b.files.Symlink(e.ctx, "sub", "/tmp/top/link"))
	find := func(path string, s sandbox.Search) (found []string) {
		e.Helper()
		matches, hasMore, err := b.files.Search(e.ctx, "/tmp/top"+path, s)
		require.NoError(e, err)
		for _, m := range matches {
			found = append(found, strings.TrimSuffix(fmt.Sprint(m.Path, ":", m.Line, ":", m.Text), ":0:"))
		}
		if hasMore {
			found = append(found, "...")
		}
		return found
	}
	assert.Equal(e, []string{"binary.go", "main.go"}, find("", sandbox.Search{Names: "*.go"}))
	assert.Equal(e, []string{"README.md", "binary.go", "main.go", "sub/deep/b.go"},
		find("", sandbox.Search{Names: "**/*.{go,md}"}))
	assert.Equal(e, []string{"main.go:2:needle", "sub/deep/b.go:1:a needle", "sub/kept.log:1:needle"},
		find("", sandbox.Search{Text: "needle$"}))
	assert.Equal(e, []string{"kept.log:1:needle"}, find("/sub", sandbox.Search{Text: "^needle"}), "the top's rules hold")
	assert.Len(e, find("", sandbox.Search{Text: "(?i)needle", All: true}), 8)
	assert.Equal(e, []string{".:1:one", ".:2:needle", ".:3:three"},
		find("/main.go", sandbox.Search{Text: "ee+dle", Context: 1}))
	assert.Equal(e, []string{".:1:one"}, find("/main.go", sandbox.Search{Text: ".", FirstOnly: true}))
	assert.Equal(e, []string{"main.go:2:needle", "..."}, find("", sandbox.Search{Text: "needle", Max: 1}))

	_, _, err := b.files.Search(e.ctx, "/tmp/none", sandbox.Search{Text: "x"})
	assert.ErrorIs(e, err, fs.ErrNotExist)
	for _, bad := range []sandbox.Search{{Text: "("}, {Names: "["}, {Context: -1}, {Max: -1}} {
		_, _, err := b.files.Search(e.ctx, "/tmp", bad)
		assert.ErrorIs(e, err, sandbox.ErrInvalid, "%+v", bad)
	}
	assert.Contains(e, strings.Join(b.decisions(), "\n"), "search")
}
