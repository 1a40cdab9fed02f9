package providertest

import (
	"bytes"
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

const (
	guestPackage = "github.com/sandbox/sandbox/provider/providertest/internal/guest"
	fetchPackage = "github.com/sandbox/sandbox/provider/providertest/internal/fetch"
	// busyboxApplets are the commands that the suite's Linux image has.
	busyboxApplets = "sh sleep cat echo id ls stat touch rm seq yes head kill ps stty " +
		"chmod mount mkfifo grep setsid true wc"

	// appID is the user id and the group id of the image's user "app".
	appID = 1234
)

// buildImage builds the suite's image, of a kind that the engine runs, and sets s.image and s.baseLayer.
func (s *suite) buildImage(t *testing.T) {
	dir := t.TempDir()
	if !s.runsLinux() {
		require.True(t, s.caps.Has(provider.WasmImages), "an engine must take OCI images, directories or WASI commands")
		s.image = filepath.Join(dir, "guest.wasm")
		require.NoError(t, gobuild.Build(t.Context(), guestPackage, s.image, true))
		return
	}
	guest := filepath.Join(dir, "guest")
	require.NoError(t, gobuild.Build(t.Context(), guestPackage, guest, false))
	entries := []imagetest.Entry{
		imagetest.File("bin/guest", 0o755, readText(t, guest)),
		imagetest.File("bin/busybox", 0o755, readText(t, staticBusybox(t))),
		imagetest.File("etc/passwd", 0o644, "root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/home/app:/bin/sh\n"),
		imagetest.File("etc/group", 0o644, "root:x:0:\napp:x:1234:\nextra:x:4321:app\n"),
	}
	for applet := range strings.FieldsSeq(busyboxApplets) {
		entries = append(entries, imagetest.Symlink("bin/"+applet, "busybox"))
	}
	s.baseLayer = imagetest.Tar(t, entries...)
	s.image = s.writeImage(t, imagetest.Image{Layers: [][]byte{s.baseLayer}})
}

// runsLinux reports whether the engine runs Linux programs. If not, it runs WASI commands.
func (s *suite) runsLinux() bool {
	return s.caps.Has(provider.OCIImages) || s.caps.Has(provider.DirImages)
}

// writeImage stores img and returns its reference. For an engine without OCI images it unpacks the layers into a
// directory, and drops the configuration.
func (s *suite) writeImage(t testing.TB, img imagetest.Image) string {
	if s.caps.Has(provider.OCIImages) {
		return imagetest.Write(t, img)
	}
	dir := testenv.TempDir(t)
	require.NoError(t, os.Chmod(dir, 0o755))
	for _, layer := range img.Layers {
		unpack := exec.CommandContext(t.Context(), "tar", "-xC", dir)
		unpack.Stdin = bytes.NewReader(layer)
		unpack.Stderr = t.Output()
		require.NoError(t, unpack.Run())
	}
	return "dir:" + dir
}

// imageWith returns the suite's image with config, and with more layers on top.
func (e *env) imageWith(config ocispec.ImageConfig, layers ...[]imagetest.Entry) string {
	img := imagetest.Image{Config: config, Layers: [][]byte{e.baseLayer}}
	for _, entries := range layers {
		img.Layers = append(img.Layers, imagetest.Tar(e, entries...))
	}
	return e.writeImage(e, img)
}

// staticBusybox returns the path of busybox, and skips the test if the program is not statically linked.
func staticBusybox(t *testing.T) string {
	path := testenv.Tool(t, "busybox")
	binary, err := elf.Open(path)
	require.NoError(t, err)
	defer binary.Close()
	if binary.Section(".interp") != nil {
		testenv.Skip(t, "%s is not static; install busybox-static", path)
	}
	return path
}

func readText(t testing.TB, path string) string {
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(data)
}
