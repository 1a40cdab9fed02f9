package build_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/runc"
)

// A fixture is a manager over runc, a context, and an image "base" that has a shell.
type fixture struct {
	*testing.T
	m        *sandbox.Manager
	stateDir string
	opts     build.Options
	// ran has the lines of the last build's steps that were not cached and had a sandbox.
	ran []int
}

func newFixture(t *testing.T, adjust ...func(*sandbox.Config)) *fixture {
	testenv.NeedRoot(t)
	cfg := sandbox.Config{
		Providers: []sandbox.Provider{runc.New(runc.Options{})}, Build: build.OnDemand,
		StateDir: testenv.TempDir(t), CacheDir: testenv.CacheDir(t), Budget: sandbox.Budget{Overcommit: 100},
	}
	for _, change := range adjust {
		change(&cfg)
	}
	m, err := sandbox.Open(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	base := exampletest.Image(t, imagetest.File("etc/passwd", 0o644, "root:x:0:0:::\napp:x:12:34:::\n"),
		imagetest.File("usr/lib/old", 0o644, ""), imagetest.Symlink("lib", "usr/lib"))
	f := &fixture{T: t, m: m, stateDir: cfg.StateDir}
	f.opts = build.Options{
		Name: "app", Context: t.TempDir(), Images: map[string]string{"base": base},
		Spec: sandbox.Spec{Isolation: sandbox.Container},
		OnStep: func(step build.Step) {
			if step.Log != "" {
				f.ran = append(f.ran, step.Line)
			}
		},
	}
	return f
}

// write puts files in the context, as names and texts. A text that starts with "-> " makes a link.
func (f *fixture) write(pairs ...string) {
	for pair := range slices.Chunk(pairs, 2) {
		name := filepath.Join(f.opts.Context, pair[0])
		require.NoError(f, os.MkdirAll(filepath.Dir(name), 0o755))
		if target, isLink := strings.CutPrefix(pair[1], "-> "); isLink {
			require.NoError(f, os.Symlink(target, name))
		} else {
			require.NoError(f, os.WriteFile(name, []byte(pair[1]), 0o644))
		}
	}
}

func (f *fixture) try(dockerfile string) (build.Image, error) {
	opts := f.opts
	opts.Dockerfile, f.ran = []byte(dockerfile), nil
	return build.Build(f.Context(), f.m, opts)
}

func (f *fixture) build(dockerfile string) build.Image {
	f.Helper()
	img, err := f.try(dockerfile)
	require.NoError(f, err)
	return img
}

// export returns an image's configuration, and a line for each entry of its last layer.
func (f *fixture) export(img build.Image) (config dockerspec.DockerOCIImage, entries []string) {
	var archive bytes.Buffer
	require.NoError(f, build.Export(f.Context(), f.m, img.Ref, &archive))
	files := map[string][]byte{}
	f.each(&archive, func(h *tar.Header, data []byte) { files[h.Name] = data })
	var index ocispec.Index
	var manifest ocispec.Manifest
	require.NoError(f, json.Unmarshal(files["index.json"], &index))
	blob := func(desc ocispec.Descriptor) []byte { return files["blobs/sha256/"+desc.Digest.Encoded()] }
	require.NoError(f, json.Unmarshal(blob(index.Manifests[0]), &manifest))
	require.NoError(f, json.Unmarshal(blob(manifest.Config), &config))
	if len(manifest.Layers) == 0 {
		return config, nil
	}
	layer, err := gzip.NewReader(bytes.NewReader(blob(manifest.Layers[len(manifest.Layers)-1])))
	require.NoError(f, err)
	f.each(layer, func(h *tar.Header, data []byte) {
		line := h.Name
		if mode := h.Mode; mode != 0o644 && mode != 0o755 && h.Linkname == "" {
			line += fmt.Sprintf(" %o", mode)
		}
		if h.Uid != 0 {
			line += fmt.Sprintf(" %d:%d", h.Uid, h.Gid)
		}
		entries = append(entries, strings.TrimSpace(line+" "+h.Linkname+string(data)))
	})
	return config, entries
}

func (f *fixture) each(r io.Reader, visit func(*tar.Header, []byte)) {
	archive := tar.NewReader(r)
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return
		}
		require.NoError(f, err)
		data, err := io.ReadAll(archive)
		require.NoError(f, err)
		visit(header, data)
	}
}

func (f *fixture) create(spec sandbox.Spec) sandbox.Sandbox {
	f.Helper()
	spec.Isolation = sandbox.Container
	sb, err := f.m.Create(f.Context(), spec)
	require.NoError(f, err)
	return sb
}

// run returns what a script prints in a sandbox, which it then closes.
func (f *fixture) run(sb sandbox.Sandbox, script string) string {
	f.Helper()
	result, err := sb.Exec(f.Context(), sandbox.Cmd{Args: []string{"sh", "-c", script}})
	require.NoError(f, err)
	require.NoError(f, sb.Close())
	return strings.TrimSpace(string(result.Stdout) + string(result.Stderr))
}
