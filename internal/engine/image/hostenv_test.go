//go:build linux

package image

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

func TestTheHostImageNamesOnlyToolchainsThatItShows(t *testing.T) {
	top := testenv.TempDir(t)
	require.NoError(t, os.Chmod(top, 0o755))
	for dir, mode := range map[string]os.FileMode{"usr": 0o755, "home": 0o755} {
		require.NoError(t, os.Mkdir(filepath.Join(top, dir), mode))
	}
	for dir, mode := range map[string]os.FileMode{"usr/jdk": 0o755, "usr/src": 0o755, "usr/private": 0o700} {
		require.NoError(t, os.Mkdir(filepath.Join(top, dir), mode))
	}
	require.NoError(t, os.Symlink("../usr/jdk", filepath.Join(top, "home/link")))
	t.Setenv("PATH", strings.ReplaceAll("T/home:T/home/link:T/usr/src:T/usr/private:T/usr/absent:.:T/usr/jdk", "T", top))
	t.Setenv("JAVA_HOME", top+"/usr/jdk")
	t.Setenv("RUSTUP_HOME", top+"/home")
	assert.Equal(t, map[string]string{
		"LANG": "C.UTF-8", "JAVA_HOME": top + "/usr/jdk", "PATH": top + "/usr/jdk:" + strings.Join(standardPath, ":"),
	}, hostEnv([]HostDir{{Path: top + "/usr", Hidden: []string{"src"}}}))
}

func TestFilesOutliveAnUpdateOfTheHostAndMemoryDoesNot(t *testing.T) {
	cfg := provider.Config{
		Image: "host", ImageID: hostIDPrefix + "earlier", Progress: func(provider.Progress) {},
		Dirs: provider.Dirs{Cache: testenv.TempDir(t), Work: t.TempDir(), State: t.TempDir()},
	}
	_, err := Prepare(t.Context(), cfg)
	assert.NoError(t, err)

	cfg.Resume = new(provider.Resume)
	_, err = Prepare(t.Context(), cfg)
	assert.ErrorIs(t, err, provider.ErrIncompatible)

	cfg.Resume, cfg.ImageID = nil, "sha256:another"
	_, err = Prepare(t.Context(), cfg)
	assert.ErrorIs(t, err, provider.ErrIncompatible)
}
