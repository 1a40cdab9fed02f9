//go:build linux

package image

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/provider"
)

type entries = []imagetest.Entry

func stacked(t *testing.T, layers ...entries) string {
	var img imagetest.Image
	for _, layer := range layers {
		img.Layers = append(img.Layers, imagetest.Tar(t, layer...))
	}
	return imagetest.Write(t, img)
}

// altered returns an image whose manifest and configuration have been through change.
func altered(t *testing.T, change func(*ocispec.Manifest, *ocispec.Image)) string {
	l := imagetest.NewLayout(t)
	var m ocispec.Manifest
	var config ocispec.Image
	l.Read(l.Add(saying(t, "altered")), &m)
	l.Read(m.Config, &config)
	change(&m, &config)
	m.Config = l.Document(m.Config.MediaType, config)
	return l.Tag("latest", l.Document(m.MediaType, m))
}

func TestWhatIsNoImageIsPassedOver(t *testing.T) {
	f, l := newFixture(t), imagetest.NewLayout(t)
	unknown, signature := l.Document("application/xml", ""), l.Add(saying(t, "signature"))
	signature.ArtifactType = "application/vnd.example.signature"
	f.refuses(l.Tag("", unknown), provider.ErrBadImage, "not a container image")
	l.Tag("", signature)
	image := l.Add(saying(t, "image"))
	image.Platform = nil
	f.says(l.Tag("latest", l.Index(unknown, signature, image)), "image")
	f.says("oci:"+l.Dir, "image")
}

func TestAHigherLevelOfProcessorIsTheLastChoice(t *testing.T) {
	f, l := newFixture(t), imagetest.NewLayout(t)
	plain, tuned := l.Add(saying(t, "plain")), l.Add(saying(t, "tuned"))
	tuned.Platform.Variant = machinePlatform().Variant
	f.says(l.Tag("both", l.Index(plain, tuned)), "plain")
	f.says(l.Tag("tuned", l.Index(tuned)), "tuned")
	tuned.Platform.Variant = "v99"
	f.refuses(l.Tag("beyond", l.Index(tuned)), provider.ErrBadImage, "v99")
}

func TestDocumentsAreChecked(t *testing.T) {
	f := newFixture(t)
	for want, change := range map[string]func(*ocispec.Manifest, *ocispec.Image){
		`type "other"`:     func(_ *ocispec.Manifest, c *ocispec.Image) { c.RootFS.Type = "other" },
		"windows":          func(_ *ocispec.Manifest, c *ocispec.Image) { c.OS, c.Architecture = "windows", "" },
		"is said to have":  func(m *ocispec.Manifest, _ *ocispec.Image) { m.Layers[0].Size++ },
		"schema version 1": func(m *ocispec.Manifest, _ *ocispec.Image) { m.SchemaVersion = 1 },
	} {
		f.refuses(altered(t, change), provider.ErrBadImage, want)
	}
	f.refuses(altered(t, func(m *ocispec.Manifest, _ *ocispec.Image) { m.SchemaVersion = 3 }), errors.ErrUnsupported,
		"upgrade")
	l := imagetest.NewLayout(t)
	require.NoError(t,
		os.WriteFile(filepath.Join(l.Dir, ocispec.ImageLayoutFile), []byte(`{"imageLayoutVersion":"2.0.0"}`), 0o644))
	f.refuses(l.Tag("latest", l.Add(saying(t, ""))), errors.ErrUnsupported, "upgrade")
}

func TestLimits(t *testing.T) {
	f, l := newFixture(t), imagetest.NewLayout(t)
	nested := l.Add(saying(t, "nested"))
	for range maxIndexDepth {
		nested = l.Index(nested)
	}
	f.says(l.Tag("nested", nested), "nested")
	var claim bytes.Buffer
	require.NoError(t, tar.NewWriter(&claim).WriteHeader(&tar.Header{Name: "huge", Size: maxImageSize}))
	long := strings.Repeat("x", maxDocument)

	for _, c := range [][2]string{
		{l.Tag("deeper", l.Index(nested)), "more than 4 deep"},
		{altered(t, func(m *ocispec.Manifest, _ *ocispec.Image) { m.Layers = slices.Repeat(m.Layers, 64) }),
			"128 layers, and the most is 127"},
		{altered(t, func(m *ocispec.Manifest, _ *ocispec.Image) { m.Layers[1].Size = maxImageSize }),
			"add up to more than 64 GiB"},
		{altered(t, func(_ *ocispec.Manifest, c *ocispec.Image) { c.Author = long }), "larger than 4 MiB"},
		{strings.TrimSuffix(imagetest.NewLayout(t).Tag(long, nested), long), "index.json is larger than 4 MiB"},
		{imagetest.Write(t, imagetest.Image{Layers: [][]byte{claim.Bytes()}}), "unpacks to more than 64 GiB"},
		{stacked(t, entries{file(strings.Repeat("a/", maxSteps+1)+"f", 0o644, "")}), "more than 128 directories"},
		{stacked(t, entries{file(strings.Repeat("a/", maxName/2)+"f", 0o644, "")}), "more than 4096 bytes"},
	} {
		f.refuses(c[0], provider.ErrLimit, c[1])
		f.refuses(c[0], provider.ErrBadImage, c[1])
	}
	_, err := f.prepare(stacked(t, entries{file(strings.Repeat("a/", maxSteps)+"f", 0o644, "")}))
	assert.NoError(t, err)

	full := &unpacker{dir: t.TempDir(), room: maxImageSize, heapBytes: maxHeapBytes + 1}
	assert.ErrorIs(t, full.unpack(t.Context(), bytes.NewReader(imagetest.Tar(t, file("f", 0o644, "")))), provider.ErrLimit)
}

func TestPaddingCountsAcrossLayers(t *testing.T) {
	padding, plain := make([]byte, 4096), &sizeLimiter{left: 8191}
	read := func() error {
		return decompress(t.Context(), bytes.NewReader(padding), digest.FromBytes(padding), plain,
			func(context.Context, io.Reader) error { return nil })
	}
	require.NoError(t, read())
	assert.ErrorIs(t, read(), provider.ErrLimit)
}

func TestTheHostsFaultsAreNotTheImages(t *testing.T) {
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	assert.Equal(t, context.Canceled, imageCache{}.explainUnpackError(cancelled, io.ErrUnexpectedEOF, "", ""))
	for errno, want := range map[syscall.Errno]error{
		syscall.EDQUOT: provider.ErrNoSpace, syscall.EIO: syscall.EIO, syscall.EMFILE: syscall.EMFILE,
	} {
		err := imageCache{}.explainUnpackError(t.Context(), &os.PathError{Err: errno}, "", "")
		assert.ErrorIs(t, err, want)
		assert.NotErrorIs(t, err, provider.ErrBadImage)
	}
}

func TestOnlyWhatShowsIsWhitedOut(t *testing.T) {
	dated := file("merged/", 0o755, "")
	dated.ModTime = time.Unix(1e9, 0)
	implied := dated
	implied.Name = "implied/"
	img, err := newFixture(t).prepare(stacked(t,
		entries{file("merged/x", 0o644, ""), file("opaque/x", 0o644, ""), file("removed/x", 0o644, ""), implied},
		entries{file(".wh.removed", 0, "")},
		entries{
			dated, file("merged/.wh.x", 0, ""), file("new/.wh.x", 0, ""), file("removed/.wh.x", 0, ""),
			file("opaque/.wh.x", 0, ""), file("opaque/.wh..wh..opq", 0, ""), file("implied/y", 0o644, ""),
		}))
	require.NoError(t, err)
	whiteouts, err := filepath.Glob(filepath.Join(img.Layers[0], "*", "x"))
	require.NoError(t, err)
	assert.Equal(t, []string{filepath.Join(img.Layers[0], "merged", "x")}, whiteouts)
	for _, dir := range []string{"merged", "implied"} {
		info, err := os.Stat(filepath.Join(img.Layers[0], dir))
		require.NoError(t, err)
		assert.Equal(t, dated.ModTime, info.ModTime(), dir)
	}
}

func TestAHardLinkBringsNothingBack(t *testing.T) {
	for _, hider := range []string{".wh.a", "a/.wh..wh..opq", "a/.wh.f", "a"} {
		ref := stacked(t, entries{file("a/f", 0o644, "")}, entries{file(hider, 0o644, "")},
			entries{imagetest.Link("g", "a/f", 0o644)})
		newFixture(t).refuses(ref, provider.ErrBadImage, "not in the image")
	}
}

func TestLossesAreAdmitted(t *testing.T) {
	device := imagetest.Entry{Header: tar.Header{Typeflag: tar.TypeChar, Name: "dev/null", Devmajor: 1, Devminor: 3}}
	for want, layer := range map[string]entries{
		lostDevices: {device, imagetest.Link("again", "dev/null", 0)},
		lostXattrs:  {file("f", 0o644, "").WithXattr("trusted.x", "1")},
		"":          {file("f", 0o644, "").WithXattr("security.selinux", "label")},
	} {
		img, err := newFixture(t).prepare(stacked(t, layer))
		require.NoError(t, err)
		assert.Equal(t, want, strings.Join(img.Caveats, ""))
	}
}

func TestATrimLeavesOnlyWhatIsHeld(t *testing.T) {
	r, dirs := startMock(t), provider.Dirs{Cache: newFixture(t).cache, Work: t.TempDir()}
	prepare := func() {
		_, err := Prepare(t.Context(), provider.Config{Image: r.ref, Dirs: dirs, Progress: func(provider.Progress) {}})
		require.NoError(t, err)
	}
	trim := func() {
		_, err := cache.Trim(t.Context(), dirs.Cache, 0)
		require.NoError(t, err)
	}
	prepare()
	cache.Drop(dirs)
	prepare()
	trim()
	r.server.Close()
	prepare()

	cache.Drop(dirs)
	trim()
	imagesDir := filepath.Join(dirs.Cache, "images")
	require.NoError(t, filepath.WalkDir(imagesDir, func(path string, entry os.DirEntry, err error) error {
		assert.True(t, entry.IsDir(), path)
		return err
	}))
}
