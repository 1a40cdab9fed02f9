package workspace_test

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/sandbox/sandbox/internal/testutil/gittest"
	"github.com/sandbox/sandbox/workspace"
)

var (
	someName = rapid.SampledFrom([]string{
		"a", "b", "c", "a b", " x", "q\"", "t\tn\n", "caf\xe9", "日本", `s\t`, "-", "b/a b", "dev/null",
	})
	somePath = rapid.Map(rapid.SliceOfN(someName, 1, 3), func(names []string) string { return strings.Join(names, "/") })
	someLine = rapid.SampledFrom([]string{
		"one\n", "two\n", "three\n", "\n", "crlf\r\n", "\r", "no end", "caf\xe9\n", "\ufeff", "trailing \n", "-- a/x\n",
		"++ b/x\n", "@@ -1 +1 @@\n",
		"diff --git a/x b/x\n", "\\ No newline at end of file\n", poem,
	})
	someText = rapid.Map(rapid.SliceOfN(someLine, 0, 12), func(lines []string) string {
		return strings.Join(lines, "")
	})
	someContents = rapid.OneOf(
		someText, someText,
		rapid.Map(someText, func(text string) string { return program + text }),
		rapid.Map(rapid.SliceOfN(rapid.Byte(), 0, 200), func(data []byte) string { return "\x00" + string(data) }),
		rapid.Map(somePath, func(target string) string { return link + target }),
	)
)

// put adds a file in the place of whatever is in its way.
func (tree files) put(name, text string) {
	maps.DeleteFunc(tree, func(other, _ string) bool {
		return strings.HasPrefix(other, name+"/") || strings.HasPrefix(name, other+"/")
	})
	tree[name] = text
}

func (tree files) edit(t *rapid.T) {
	if len(tree) == 0 || rapid.IntRange(0, 3).Draw(t, "kind") == 0 {
		tree.put(somePath.Draw(t, "path"), someContents.Draw(t, "contents"))
		return
	}
	name := rapid.SampledFrom(slices.Sorted(maps.Keys(tree))).Draw(t, "file")
	text := tree[name]
	switch rapid.SampledFrom([]string{"splice", "rename", "remove", "replace"}).Draw(t, "edit") {
	case "splice":
		if from := rapid.IntRange(0, len(text)).Draw(t, "from"); !strings.HasPrefix(text, link) {
			tree[name] = text[:from] + someText.Draw(t, "text") + text[rapid.IntRange(from, len(text)).Draw(t, "to"):]
		}
	case "rename":
		delete(tree, name)
		tree.put(somePath.Draw(t, "path"), text)
	case "remove":
		delete(tree, name)
	default:
		tree[name] = someContents.Draw(t, "contents")
	}
}

// crossesLoop reports whether a link that loops becomes a directory, which git cannot apply even from its own patch.
func crossesLoop(dir string, after files) bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(after)), func(name string) bool {
		_, err := os.Lstat(filepath.Join(dir, name))
		return errors.Is(err, syscall.ELOOP)
	})
}

func TestPatchAndApplyReproduceTheTree(t *testing.T) {
	gittest.FixSeed(t)
	f := newFixture(t)
	rapid.Check(t, func(t *rapid.T) {
		before := files{}
		for range rapid.IntRange(0, 8).Draw(t, "files") {
			before.put(somePath.Draw(t, "path"), someContents.Draw(t, "contents"))
		}
		after := maps.Clone(before)
		for range rapid.IntRange(1, 8).Draw(t, "edits") {
			after.edit(t)
		}
		var err error
		f.host, f.guest = f.newDir(before), f.newDir(after)
		f.ws, err = workspace.Capture(f.Context(), f.store, f.host, workspace.Options{})
		require.NoError(t, err)
		changes := f.changes()

		patched, patch := f.newDir(before), f.patch(changes, workspace.Review{})
		if !crossesLoop(patched, after) {
			f.gitApply(patched, patch)
			require.Equal(t, after, f.read(patched), patch)
		}
		require.NoError(t, changes.Apply(f.Context(), workspace.Review{}))
		require.Equal(t, after, f.read(f.host))
		for _, dir := range []string{f.host, f.guest, patched} {
			require.NoError(t, os.RemoveAll(dir))
		}
	})
}
