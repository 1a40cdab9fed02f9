package tree

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

// An outline has a line for each entry.
type outline []string

func (t *outline) Entry(e provider.Entry) error {
	line := e.Path
	switch {
	case e.Removed:
		line += " removed"
	case e.SameAs != "":
		line += " = " + e.SameAs
	case e.Opaque:
		line += "/ opaque"
	case e.Mode.IsDir():
		line += "/"
	default:
		line += ": "
	}
	*t = append(*t, line)
	return nil
}

func (t *outline) Data(p []byte) error {
	(*t)[len(*t)-1] += string(p)
	return nil
}

func (*outline) Hole(int64) error { return nil }

func runIn(t *testing.T, dir, script string) {
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
	cmd.Dir = dir
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
}

// mountOverlay returns a directory with upper, work and merged, over the given layers in it.
func mountOverlay(t *testing.T, dir, lowers, options string) {
	runIn(t, dir, "mkdir upper work merged")
	merged := filepath.Join(dir, "merged")
	options = fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work,%s", lowers, dir, options)
	require.NoError(t, unix.Mount("overlay", merged, "overlay", 0, options))
	t.Cleanup(func() { assert.NoError(t, unix.Unmount(merged, unix.MNT_DETACH)) })
}

func TestAnOverlaysChangesNeedNoRedirectOrIndex(t *testing.T) {
	testenv.NeedRoot(t)
	const lower = `mkdir -p lower/a/b lower/c lower/d; cd lower
		printf f >a/b/f; printf one >c/one; ln c/one d/two; printf x >c/x; ln c/x a/y`
	cases := map[string]struct {
		script string
		want   []string
	}{
		"a new directory":      {"mkdir n", []string{"n/"}},
		"a replaced directory": {"rm -r a/b; mkdir a/b", []string{"a/", "a/b/ opaque"}},
		"a renamed directory":  {"printf g >a/b/g; mv -T a/b n", []string{"a/", "a/b removed", "n/", "n/f: f", "n/g: g"}},
		"renamed over another": {"mv -T a/b n; mkdir m; mv -T n a/b", []string{"a/", "m/", "a/b/ opaque", "a/b/f: f"}},
		"a changed link":       {"printf + >>c/one", []string{"c/", "c/one: one+", "d/", "d/two = c/one"}},
		"changed and unlinked": {"printf + >>c/one; rm c/one", []string{"c/", "c/one removed", "d/", "d/two: one+"}},
		"a link in a renamed directory": {
			"mv -T a n", []string{"a removed", "c/", "c/x: x", "n/", "n/b/", "n/b/f: f", "n/y = c/x"},
		},
	}
	for name, c := range cases {
		for _, options := range []string{TrustedOverlay, TrustedOverlay + ",nfs_export=on"} {
			t.Run(name, func(t *testing.T) {
				dir := t.TempDir()
				runIn(t, dir, lower)
				mountOverlay(t, dir, dir+"/lower", options)
				runIn(t, dir+"/merged", c.script)
				open := func(name string) *os.Root {
					root, err := os.OpenRoot(filepath.Join(dir, name))
					require.NoError(t, err)
					t.Cleanup(func() { root.Close() })
					return root
				}
				overlay := Overlay{Upper: open("upper"), Work: open("work"), Lowers: []*os.Root{open("lower")}}
				overlay.Merged = func() (*os.Root, error) { return open("merged"), nil }

				var got outline
				require.NoError(t, new(Walker).WalkOverlay(t.Context(), overlay, &got))
				assert.Equal(t, slices.Concat([]string{"./"}, c.want), []string(got))
			})
		}
	}
}

func TestATrustedOverlayObeysALayersMarks(t *testing.T) {
	testenv.NeedRoot(t)
	dir := t.TempDir()
	runIn(t, dir, "mkdir -p top/a/b bottom/a/b; touch top/a/b/new bottom/a/b/old")
	require.NoError(t, unix.Setxattr(dir+"/top/a/b", OpaqueMark, []byte("y"), 0))
	cover, err := TrustMarks(t.Context(), dir+"/top")
	require.NoError(t, err)
	mountOverlay(t, dir, cover+":"+dir+"/top:"+dir+"/bottom", TrustedOverlay)

	assert.FileExists(t, dir+"/merged/a/b/new")
	assert.NoFileExists(t, dir+"/merged/a/b/old")
	_, err = unix.Getxattr(dir+"/merged/a/b", OpaqueMark, nil)
	assert.ErrorIs(t, err, unix.ENODATA, "the guest does not see the mark")
}
