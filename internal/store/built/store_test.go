package built

import (
	"errors"
	"os"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// openFixture returns a copy of a store of version 1, in which "app" has had two images.
func openFixture(t *testing.T) *Store {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/v1")))
	return New(dir)
}

var nothingInUse = Retention{InUse: func() (map[string]bool, error) { return map[string]bool{}, nil }}

func TestVersion1Opens(t *testing.T) {
	s := openFixture(t)
	layouts := len(s.list(layoutsDir))
	_, err := s.Collect(nothingInUse)
	require.NoError(t, err)
	assert.Len(t, s.list(layoutsDir), layouts-1)

	now, err := s.Find("app", "")
	require.NoError(t, err)
	pinned, err := s.Find("app", now.Digest)
	require.NoError(t, err)
	var manifest ocispec.Manifest
	require.NoError(t, s.ReadBlob(pinned.Digest, &manifest))
	var config ocispec.Image
	require.NoError(t, s.ReadBlob(manifest.Config.Digest, &config))
	assert.Equal(t, "2", config.Config.Labels["version"])
}

func TestALaterVersionIsLeftAsItIs(t *testing.T) {
	s := openFixture(t)
	require.NoError(t, os.WriteFile(s.namePath("app"), []byte(`{"version": 2}`), 0o600))
	_, err := s.Find("app", "")
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	freed, err := s.Collect(nothingInUse)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.Zero(t, freed)
}
