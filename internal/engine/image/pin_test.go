//go:build linux

package image_test

import (
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/engine/image"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

func TestPinNamesOneImageForAnotherMachine(t *testing.T) {
	registry, layout := imagetest.StartRegistry(t, false), imagetest.NewLayout(t)
	pin := func(ref string) (string, error) {
		cfg := provider.Config{Image: ref, Dirs: provider.Dirs{Work: t.TempDir(), Cache: testenv.TempDir(t)},
			Progress: func(provider.Progress) {}}
		_, pinned, err := image.Pin(t.Context(), cfg, registry.Host+"/pushed")
		return pinned, err
	}
	one := layout.Add(imagetest.Image{Layers: [][]byte{imagetest.Tar(t, imagetest.File("file", 0o644, ""))}})
	pushed := registry.Host + "/pushed@" + one.Digest.String()
	for _, c := range [][2]string{
		{layout.Tag("local", one), pushed},
		{pushed, pushed},
		{registry.Push(layout, layout.Index(layout.Add(imagetest.Image{Arch: "s390x"}), one), "app", "1"),
			registry.Host + "/app@" + one.Digest.String()},
	} {
		pinned, err := pin(c[0])
		require.NoError(t, err)
		assert.Equal(t, c[1], pinned)
	}

	var manifest ocispec.Manifest
	layout.Read(one, &manifest)
	manifest.Layers[0].URLs = []string{"http://" + registry.Host + "/elsewhere"}
	_, err := pin(layout.Tag("foreign", layout.Document(manifest.MediaType, manifest)))
	assert.ErrorIs(t, err, provider.ErrBadImage)
}
