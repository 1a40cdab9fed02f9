package build_test

import (
	"bytes"
	"compress/gzip"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
)

func (f *fixture) prune(m *sandbox.Manager) int64 {
	freed, err := build.Prune(f.Context(), m)
	require.NoError(f, err)
	return freed
}

func (f *fixture) buildVersion(version string) build.Image {
	return f.build("FROM base\nCOPY <<END /version\n" + version + "\nEND")
}

func TestWhatANameOrASnapshotStandsOnIsKept(t *testing.T) {
	f := newFixture(t)
	f.buildVersion("1")
	f.run(f.create(sandbox.Spec{Image: "built:app", Name: "n", Persistence: sandbox.Filesystem}), "true")
	f.buildVersion("2")
	sb := f.create(sandbox.Spec{Image: "built:app"})
	id, err := sb.Snapshot(t.Context(), sandbox.SnapshotOptions{})
	require.NoError(t, err)
	require.NoError(t, sb.Close())
	f.buildVersion("3")
	running := f.create(sandbox.Spec{Image: "built:app"})
	require.NoError(t, build.Remove(f.m, "app"))
	f.prune(f.m)

	resumed, err := f.m.Resume(t.Context(), "n", sandbox.Spec{Image: "built:app"})
	require.NoError(t, err)
	assert.Equal(t, "1", f.run(resumed, "cat /version"))
	assert.Equal(t, "2", f.run(f.create(sandbox.Spec{From: id}), "cat /version"))
	forks, err := running.Fork(t.Context(), 1, sandbox.ForkOptions{})
	require.NoError(t, err)
	assert.Equal(t, "33", f.run(forks[0], "cat /version")+f.run(running, "cat /version"))
	_, err = f.m.Create(t.Context(), sandbox.Spec{Image: "built:app", Isolation: sandbox.Container})
	assert.ErrorIs(t, err, sandbox.ErrImageNotFound)

	require.NoError(t, f.m.Remove(t.Context(), "n"))
	require.NoError(t, f.m.RemoveSnapshot(t.Context(), id))
	assert.Positive(t, f.prune(f.m))
	blobs, _ := filepath.Glob(filepath.Join(f.stateDir, "images", "*", "blobs", "*", "*"))
	assert.Empty(t, blobs)
}

func TestImagesBelongToTheirNamespace(t *testing.T) {
	f := newFixture(t)
	img := f.buildVersion("1")
	tenant, err := f.m.In("tenant")
	require.NoError(t, err)
	spec := sandbox.Spec{Image: img.Ref, Isolation: sandbox.Container, Persistence: sandbox.Filesystem}
	_, err = tenant.Create(t.Context(), spec)
	require.ErrorIs(t, err, sandbox.ErrImageNotFound)

	pool, err := f.m.NewPool(t.Context(), sandbox.PoolConfig{Spec: spec, Max: 1})
	require.NoError(t, err)
	sb, err := pool.Claim(t.Context(), sandbox.Claim{Namespace: "tenant", Name: "n"})
	require.NoError(t, err)
	require.NoError(t, errors.Join(sb.Close(), pool.Close(), build.Remove(f.m, "app")))
	f.prune(f.m)
	f.prune(tenant)
	sb, err = tenant.Resume(t.Context(), "n", sandbox.Spec{})
	require.NoError(t, err)
	assert.Equal(t, "1", f.run(sb, "cat /version"), "a claim takes its image along")

	img = f.buildVersion("2")
	copied, err := build.Copy(t.Context(), f.m, tenant, "built:app")
	require.NoError(t, err)
	assert.Equal(t, img, copied)
}

func TestABuildIsHeldToTheCeiling(t *testing.T) {
	f := newFixture(t, func(cfg *sandbox.Config) { cfg.Ceiling = &sandbox.Ceiling{Images: []string{"built:allowed"}} })
	f.opts.Name = "other"
	f.build("FROM scratch")
	for _, base := range []string{"base", "built:other", "registry.test/image"} {
		_, err := f.try("FROM " + base)
		assert.ErrorIs(t, err, sandbox.ErrOverCeiling, base)
	}
}

func TestADockerfileIsBuiltOnDemandAndOnce(t *testing.T) {
	f := newFixture(t)
	_, err := build.Tag(t.Context(), f.m, f.opts.Images["base"], "shell")
	require.NoError(t, err)
	f.write("Dockerfile", "FROM built:shell\nRUN echo $RANDOM$RANDOM >/drawn")
	var starts sync.WaitGroup
	drawn := make([]string, 3)
	for i := range drawn {
		starts.Go(func() { drawn[i] = f.run(f.create(sandbox.Spec{Image: "dockerfile:" + f.opts.Context}), "cat /drawn") })
	}
	starts.Wait()
	assert.Regexp(t, `^\d+$`, drawn[0])
	assert.Len(t, slices.Compact(drawn), 1)
}

func TestACommitIsPushedAndPulled(t *testing.T) {
	f := newFixture(t)
	f.buildVersion("1")
	sb := f.create(sandbox.Spec{Image: "built:app", Dir: "/m", Mounts: []sandbox.Mount{{Path: "/m"}}})
	_, err := sb.Exec(t.Context(), sandbox.Cmd{Args: []string{"sh", "-c", "rm /version; echo root >/r; echo mount >f"}})
	require.NoError(t, err)
	id, err := sb.Snapshot(t.Context(), sandbox.SnapshotOptions{})
	require.NoError(t, err)
	require.NoError(t, sb.Close())
	img, err := build.Commit(t.Context(), f.m, id, "committed:v1")
	require.NoError(t, err)

	registry := imagetest.StartRegistry(t, false)
	target := registry.Host + "/team/app:v1"
	_, err = build.Push(t.Context(), f.m, img.Ref, target)
	require.NoError(t, err)
	require.NoError(t, build.Pull(t.Context(), f.m, target))
	registry.Stop()
	sb = f.create(sandbox.Spec{Image: target})
	assert.Equal(t, img.ID, sb.Info().ImageID)
	assert.Equal(t, "root\nmount", f.run(sb, "cat /version /r f 2>/dev/null"))
}

func TestAnImportIsBounded(t *testing.T) {
	f := newFixture(t)
	var archive bytes.Buffer
	compressed := gzip.NewWriter(&archive)
	_, err := compressed.Write(imagetest.Tar(t, imagetest.File("large", 0o644, strings.Repeat(" ", 2<<20))))
	require.NoError(t, errors.Join(err, compressed.Close()))
	_, err = build.Import(t.Context(), f.m, bytes.NewReader(archive.Bytes()), "files", 1<<20)
	assert.ErrorIs(t, err, sandbox.ErrLimit)
	_, err = build.Import(t.Context(), f.m, bytes.NewReader(archive.Bytes()[:archive.Len()/2]), "files", 0)
	assert.Error(t, err)
	_, err = build.Import(t.Context(), f.m, strings.NewReader("text"), "files", 0)
	assert.ErrorIs(t, err, sandbox.ErrInvalid)
	img, err := build.Import(t.Context(), f.m, &archive, "files", 0)
	require.NoError(t, err)
	_, entries := f.export(img)
	assert.Equal(t, []string{"large"}, entries)
}
