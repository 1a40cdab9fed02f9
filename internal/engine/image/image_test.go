//go:build linux

package image

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

var file = imagetest.File

type fixture struct {
	*testing.T
	cache string
	pull  bool

	mu    sync.Mutex
	steps map[string]int // completed, by action
}

func newFixture(t *testing.T) *fixture {
	for _, name := range []string{"DOCKER_CONFIG", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"} {
		t.Setenv(name, t.TempDir())
	}
	return &fixture{T: t, cache: testenv.TempDir(t), steps: map[string]int{}}
}

func (f *fixture) prepare(ref string) (*Image, error) {
	dirs := provider.Dirs{Cache: f.cache}
	return Prepare(f.Context(), provider.Config{Image: ref, Pull: f.pull, Dirs: dirs, Progress: func(p provider.Progress) {
		f.mu.Lock()
		defer f.mu.Unlock()
		if p.Done == p.Total {
			f.steps[p.Action]++
		}
	}})
}

// says checks the file "says" in an image's top layer.
func (f *fixture) says(ref, want string) *Image {
	f.Helper()
	img, err := f.prepare(ref)
	require.NoError(f, err)
	got, err := os.ReadFile(filepath.Join(img.Layers[0], "says"))
	require.NoError(f, err)
	assert.Equal(f, want, string(got))
	return img
}

func (f *fixture) refuses(ref string, kind error, text string) {
	f.Helper()
	_, err := f.prepare(ref)
	assert.ErrorIs(f, err, kind)
	assert.ErrorContains(f, err, text)
	left, _ := os.ReadDir(filepath.Join(f.cache, "drafts"))
	assert.Empty(f, left)
}

func saying(t testing.TB, text string) imagetest.Image {
	return imagetest.Image{Layers: [][]byte{imagetest.Tar(t, file("base", 0o644, "shared")),
		imagetest.Tar(t, file("says", 0o644, text))}}
}

func TestCompression(t *testing.T) {
	for _, mediaType := range []string{
		ocispec.MediaTypeImageLayer, ocispec.MediaTypeImageLayerGzip, ocispec.MediaTypeImageLayerZstd,
	} {
		img := saying(t, mediaType)
		img.MediaType = mediaType
		newFixture(t).says(imagetest.Write(t, img), mediaType)
	}
}

func TestLayersAreUnpackedOnceAndShared(t *testing.T) {
	f := newFixture(t)
	a, b := imagetest.Write(t, saying(t, "a")), imagetest.Write(t, saying(t, "b"))
	var all sync.WaitGroup
	for _, ref := range []string{a, b, a, b, a, b} {
		all.Go(func() {
			_, err := f.prepare(ref)
			assert.NoError(t, err)
		})
	}
	all.Wait()
	assert.Equal(t, f.says(a, "a").Layers[1], f.says(b, "b").Layers[1])
	unpacked, err := os.ReadDir(filepath.Join(f.cache, "images", "layers"))
	require.NoError(t, err)
	assert.Len(t, unpacked, 3)
}

func TestTagsAndPlatforms(t *testing.T) {
	f, l := newFixture(t), imagetest.NewLayout(t)
	foreign := saying(t, "foreign")
	foreign.Arch = "s390x"
	f.says(l.Tag("multi", l.Index(l.Add(foreign), l.Add(saying(t, "native")))), "native")
	f.says("oci:"+l.Dir, "native")
	f.says(l.Tag("host.test/a:1", l.Add(saying(t, "named"))), "named")

	f.refuses("oci:"+l.Dir, provider.ErrBadImage, "oci:DIR:TAG")
	f.refuses("oci:"+l.Dir+":other", provider.ErrImageNotFound, "multi")
	f.refuses(l.Tag("foreign", l.Index(l.Add(foreign))), provider.ErrBadImage, `built for "linux/s390x"`)
	for _, foreign.Arch = range []string{"386", "arm"} {
		desc := l.Add(foreign)
		f.refuses(l.Tag(foreign.Arch, desc), provider.ErrBadImage, "built for")
		desc.Platform = nil
		f.refuses(l.Tag("unsaid-"+foreign.Arch, desc), provider.ErrBadImage, "built for")
	}
}

func TestEveryBlobIsChecked(t *testing.T) {
	for i := range 4 {
		l := imagetest.NewLayout(t)
		desc := l.Add(saying(t, "original"))
		var m ocispec.Manifest
		l.Read(desc, &m)
		victim := l.BlobPath([]ocispec.Descriptor{desc, m.Config, m.Layers[0], m.Layers[1]}[i].Digest)
		data, err := os.ReadFile(victim)
		require.NoError(t, err)
		data[len(data)/4] ^= 1
		require.NoError(t, os.WriteFile(victim, data, 0o644))
		newFixture(t).refuses(l.Tag("latest", desc), provider.ErrBadImage, "does not match its digest")
	}
}

func TestAnImageCannotPoisonTheCache(t *testing.T) {
	f, l := newFixture(t), imagetest.NewLayout(t)
	var honest, forged ocispec.Manifest
	genuine := l.Add(saying(t, "genuine"))
	l.Read(genuine, &honest)
	l.Read(l.Add(saying(t, "forged")), &forged)
	forged.Config = honest.Config
	f.refuses(l.Tag("forged", l.Document(forged.MediaType, forged)), provider.ErrBadImage, "do not match the digest")
	f.says(l.Tag("genuine", genuine), "genuine")

	// Nor does knowing an image's digests give another its cached layers.
	f.refuses("oci:"+l.Dir+":forged", provider.ErrBadImage, "do not match the digest")
	thief := imagetest.NewLayout(t)
	stolen := thief.Add(saying(t, "genuine"))
	require.NoError(t, os.Remove(thief.BlobPath(honest.Layers[1].Digest)))
	f.refuses(thief.Tag("latest", stolen), provider.ErrBadImage, "no such file")

	forged.Layers[0].Digest = "sha256:../../../../canary"
	f.refuses(l.Tag("path", l.Document(forged.MediaType, forged)), provider.ErrBadImage, "digest")
}

func TestALayerCannotReachOutsideItsRoot(t *testing.T) {
	outside := t.TempDir()
	canary := filepath.Join(outside, "canary")
	require.NoError(t, os.WriteFile(canary, []byte("alive"), 0o600))
	before, err := os.Stat(canary)
	require.NoError(t, err)
	const up = "../../../../../../../../../.."
	link, hard := imagetest.Symlink, imagetest.Link
	type layer = []imagetest.Entry
	for name, layers := range map[string][]layer{
		"dots":                {{file(up+canary, 0o666, "dead")}},
		"absolute":            {{file(canary, 0o666, "dead")}},
		"link":                {{link("d", outside), file("d/canary", 0o666, "dead")}},
		"relative link":       {{link("d", up+outside), file("d/new", 0o666, "dead")}},
		"link below":          {{link("d", outside)}, {file("d/canary", 0o666, "dead")}},
		"link then file":      {{link("f", canary), file("f", 0o666, "dead")}},
		"hard link":           {{hard("f", canary, 0o666)}},
		"hard link with dots": {{hard("f", up+canary, 0o666)}},
		"hard link by link":   {{link("d", outside), hard("f", "d/canary", 0o666)}},
		"hard link to link":   {{link("l", canary), hard("f", "l", 0o666)}},
		"hard link below":     {{link("d", outside)}, {hard("f", "d/canary", 0o666)}},
		"whiteout":            {{link("d", outside), file("d/.wh.canary", 0, "")}},
		"whiteout then link":  {{file("d/.wh.new", 0, ""), link("d", outside)}},
		"whiteout of dots":    {{file(".wh...", 0, "")}},
		"mode then link":      {{file("d/canary/", 0o555, ""), link("d", outside)}},
	} {
		var img imagetest.Image
		for _, entries := range layers {
			img.Layers = append(img.Layers, imagetest.Tar(t, entries...))
		}
		prepared, err := newFixture(t).prepare(imagetest.Write(t, img))
		if err != nil {
			assert.ErrorIs(t, err, provider.ErrBadImage, name)
		} else if info, err := os.Lstat(filepath.Join(prepared.Layers[0], "f")); err == nil {
			assert.False(t, os.SameFile(before, info), name)
		}
		entries, err := os.ReadDir(outside)
		require.NoError(t, err)
		require.Len(t, entries, 1, name)
		after, err := entries[0].Info()
		require.NoError(t, err)
		require.Equal(t, []any{before.Mode(), before.ModTime(), before.Size()},
			[]any{after.Mode(), after.ModTime(), after.Size()}, name)
	}
}

func TestALayerCannotReadAHostLink(t *testing.T) {
	outside := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(outside, "sub"), 0o755))
	require.NoError(t, os.Symlink("private-name", filepath.Join(outside, "sub", "ln")))
	img, err := newFixture(t).prepare(imagetest.Write(t, imagetest.Image{Layers: [][]byte{
		imagetest.Tar(t, imagetest.Symlink("x", outside), imagetest.Symlink("a", "x/sub"), file("a/ln/f", 0o644, "")),
	}}))
	require.NoError(t, err)
	assert.FileExists(t, filepath.Join(img.Layers[0], outside, "sub", "ln", "f"))
}

func TestWhatALayerMayNotBring(t *testing.T) {
	device := imagetest.Entry{Header: tar.Header{Typeflag: tar.TypeChar, Name: "disk", Devmajor: 1, Devminor: 3}}
	img := newFixture(t).says(imagetest.Write(t, imagetest.Image{Layers: [][]byte{
		imagetest.Tar(t, file("hidden", 0o644, "")),
		imagetest.Tar(t, device, file(".wh..wh..opq", 0, ""), file("says", 0o644, "top")),
	}}), "top")
	assert.Len(t, img.Layers, 1, "an opaque root hides the layers below")
	assert.NoFileExists(t, filepath.Join(img.Layers[0], "disk"))
	assert.Equal(t, []string{lostDevices}, img.Caveats)
}

func TestDockerArchive(t *testing.T) {
	f, path := newFixture(t), filepath.Join(t.TempDir(), "image.tar.gz")
	for _, text := range []string{"first", "saved again"} {
		layer := imagetest.Tar(t, file("says", 0o644, text))
		config := fmt.Sprintf(`{"os":"linux","architecture":%q,"config":{"Env":["A=1"],"WorkingDir":"w"},`+
			`"rootfs":{"type":"layers","diff_ids":[%q]}}`,
			runtime.GOARCH, digest.FromBytes(layer))
		manifest, err := json.Marshal([]map[string]any{{"Config": "c.json", "RepoTags": []string{"a:1", "a:2"},
			"Layers": []string{"1/layer.tar"}}})
		require.NoError(t, err)
		var compressed bytes.Buffer
		w := gzip.NewWriter(&compressed)
		_, err = w.Write(imagetest.Tar(t,
			file("1/layer.tar", 0o644, string(layer)), file("c.json", 0o644, config), file("manifest.json", 0o644,
				string(manifest))))
		require.NoError(t, err)
		require.NoError(t, w.Close())
		require.NoError(t, os.WriteFile(path, compressed.Bytes(), 0o644))

		f.says("docker-archive:"+path, text)
		img := f.says("docker-archive:"+path, text)
		assert.Equal(t, map[string]string{"A": "1"}, img.Env)
		assert.Equal(t, "/w", img.Dir)
	}
	assert.Equal(t, 2, f.steps["download"], "an archive is read once")
	want, err := f.prepare("docker-archive:" + path)
	require.NoError(t, err)
	_, err = cache.Trim(t.Context(), f.cache, 0)
	require.NoError(t, err)
	require.NoDirExists(t, want.Layers[0])
	again, err := f.prepare("docker-archive:" + path)
	require.NoError(t, err, "and again once the cache has been trimmed")
	assert.FileExists(t, filepath.Join(again.Layers[0], "says"))

	for _, tags := range [][2]string{{`["a:1"]`, `["b:1"]`}, {`[]`, `[]`}} {
		config := fmt.Sprintf(`{"os":"linux","architecture":%q}`, runtime.GOARCH)
		manifest := fmt.Sprintf(`[{"Config":"a","RepoTags":%s},{"Config":"b","RepoTags":%s}]`, tags[0], tags[1])
		two := imagetest.Tar(t, file("a", 0o644, config), file("b", 0o644, config+" "),
			file("manifest.json", 0o644, manifest))
		require.NoError(t, os.WriteFile(path, two, 0o644))
		f.refuses("docker-archive:"+path, provider.ErrBadImage, "several images")
	}

	require.NoError(t, os.WriteFile(path, imagetest.Tar(t, file("etc/passwd", 0o644, "")), 0o644))
	f.refuses("docker-archive:"+path, provider.ErrBadImage, "docker save")
}
