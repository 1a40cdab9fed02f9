package gitpatch_test

import (
	"bufio"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/git/gitpatch"
	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/testutil/gittest"
)

func side(text string, binary bool) gitpatch.Side {
	id := gitrepo.SHA1.New()
	id.Write(append(gitrepo.Header("blob", int64(len(text))), text...))
	return gitpatch.Side{Path: "file", Mode: gitrepo.Regular, ID: id.Sum(nil), Size: int64(len(text)), Binary: binary,
		Copy: func(w io.Writer) error {
			_, err := io.WriteString(w, text)
			return err
		}}
}

// roundTrip has git apply a patch and take it back, and returns git's count of its lines.
func roundTrip(t *testing.T, old, current string, binary bool) string {
	var patch strings.Builder
	w := bufio.NewWriter(&patch)
	require.NoError(t, gitpatch.Write(w, gitpatch.Change{Old: side(old, binary), New: side(current, binary)}))
	require.NoError(t, w.Flush())
	dir := t.TempDir()
	for name, text := range map[string]string{"file": old, "old": old, "new": current, "patch": patch.String()} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	return gittest.Shell(t, dir,
		"git apply patch; cmp file new; git apply -R patch; cmp file old; git apply --numstat patch")
}

func TestLongTexts(t *testing.T) {
	gittest.Isolate(t)
	var lines []string
	for i := range 20_000 {
		lines = append(lines, fmt.Sprintln("line", i), "}\n")
	}
	old := strings.Join(lines, "")

	scattered := slices.Clone(lines)
	for i := 0; i < len(lines); i += 1000 {
		scattered[i] = "changed\n"
	}
	assert.Equal(t, "40\t40\tfile\n", roundTrip(t, old, strings.Join(scattered, ""), false))
	assert.Equal(t, "100\t100\tfile\n",
		roundTrip(t, old, strings.Join(slices.Concat(lines[100:30_000], lines[:100], lines[30_000:]), ""), false))
	assert.Equal(t, "-\t-\tfile\n", roundTrip(t, old, old[1:], true))

	slices.Reverse(lines)
	roundTrip(t, old, strings.Join(lines, ""), false)
	roundTrip(t, strings.Repeat("a\nb\n", 10_000), strings.Repeat("b\nb\na\n", 10_000), false)
}

// Few distinct lines make for repeats, hunks that nearly touch, and last lines with no line break.
func TestShortTextsApply(t *testing.T) {
	gittest.Isolate(t)
	random := rand.New(rand.NewPCG(1, 2))
	line := func() string {
		return []string{"\n", "}\n", "\r\n", "x", fmt.Sprintln(random.IntN(50))}[random.IntN(5)]
	}
	for range 100 {
		var old, current string
		for range random.IntN(30) {
			shared := line()
			if random.IntN(8) > 0 {
				old += shared
			}
			if random.IntN(8) > 0 {
				current += shared
			}
		}
		if old != current {
			roundTrip(t, old, current, false)
		}
	}
}

func TestTooManyLinesMakeABinaryPatch(t *testing.T) {
	gittest.Isolate(t)
	half := strings.Repeat("\n", 1<<19)
	assert.Equal(t, "1\t0\tfile\n", roundTrip(t, half, half+"x", false))
	assert.Equal(t, "-\t-\tfile\n", roundTrip(t, half, half+"x\n", false))
}
