package providertest

import (
	"os"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

var durabilityCases = append(keeping(provider.Filesystem,
	needing("FilesOutliveTheirEngine", filesOutliveEngine, provider.DurableFiles, provider.Subprocesses),
	needing("ALaterVolumeOutlivesItsEngine", laterVolumeOutlivesEngine, provider.DurableFiles, provider.Subprocesses),
	needing("AResumedFilesystemIsTheSame", sameFilesystem, provider.ExactLayers),
	needing("RenamesAndLinksAreSalvaged", salvagedRenames, provider.ExactLayers, provider.DurableFiles, provider.Subprocesses),
	needing("TheRootAndMountsShareTheDiskLimit", sharedDiskLimit, provider.DiskLimit),
	needing("FreedSpaceGoesBackToTheHost", freedSpace, provider.DiskLimit),
), keeping(provider.Memory,
	needing("AWatcherGoesOnAfterAPause", watcherAfterPause),
)...)

// hostDiskCases put the guest's files on a filesystem of their own, which takes root.
func (s *suite) hostDiskCases() []testCase {
	if s.caps.Remote || os.Geteuid() != 0 {
		return nil
	}
	return keeping(provider.Filesystem, needing("AFullHostDiskCorruptsNothing", fullHostDisk))
}

// namedWithVolume is a spec with both kinds of layer that last: the root, which has /w, and a volume at /v.
func (e *env) namedWithVolume(name string, level sandbox.Persistence) sandbox.Spec {
	return sandbox.Spec{
		Name: name, Persistence: level, Limits: e.smallLimits(), Mounts: []sandbox.Mount{{Path: "/v", Volume: name}},
	}
}

var lastingDirs = []string{"/w", "/v"}

// killTree kills a sandbox's processes on the host, but for the first few, of which the supervisor is the first.
func (b box) killTree(spared int) {
	b.Helper()
	processes := testenv.ProcessesOf(b.Info().ID)
	if len(processes) == 0 {
		testenv.Skip(b, "the engine has no process on this host")
	}
	for _, pid := range processes[spared:] {
		testenv.Kill(pid)
	}
	<-b.Done()
	require.NoError(b, b.Close())
}

func filesOutliveEngine(e *env) {
	b := e.create(e.namedWithVolume("outlives", sandbox.Filesystem))
	want := ""
	for spared, text := range []string{"with the supervisor;", "without it;"} {
		want += text
		b.output(guest("mkdir", "/w"))
		for _, dir := range lastingDirs {
			b.output(guest("append", dir+"/file", text))
		}
		b.killTree(spared)

		b = e.resume(e.manager, "outlives", sandbox.Spec{})
		assert.Empty(e, b.Info().Losses)
		for _, dir := range lastingDirs {
			assert.Equal(e, want, b.read(dir+"/file"))
		}
	}
}

func laterVolumeOutlivesEngine(e *env) {
	volume := sandbox.Mount{Path: "/v", Volume: "mounted-later"}
	b := e.create(sandbox.Spec{Limits: e.smallLimits()})
	require.NoError(e, b.Mount(e.ctx, volume))
	b.output(guest("write", "/v/file", "unsaved"))
	b.killTree(0)
	assert.Equal(e, "unsaved", e.create(sandbox.Spec{Mounts: []sandbox.Mount{volume}}).read("/v/file"))
}

// resumedWithLinks returns a sandbox whose lower layers have a directory, and a file with three names.
func (e *env) resumedWithLinks(name string) box {
	b := e.create(e.namedWithVolume(name, sandbox.Filesystem))
	for _, dir := range lastingDirs {
		b.write(dir+"/old/inner/file", "moved")
		b.write(dir+"/first", "1")
		b.write(dir+"/apart/other", "")
		b.output(guest("link", dir+"/first", dir+"/apart/second"))
		b.output(guest("link", dir+"/first", dir+"/old/third"))
	}
	require.NoError(e, b.Pause(e.ctx))
	return e.resume(e.manager, name, sandbox.Spec{})
}

func (b box) renameAndAppend() {
	for _, dir := range lastingDirs {
		b.output(guest("rename", dir+"/old", dir+"/new"))
		b.output(guest("append", dir+"/first", "2"))
		assert.Equal(b, "12", b.read(dir+"/apart/second"))
	}
}

func (b box) assertRenamedAndLinked() {
	for _, dir := range lastingDirs {
		assert.Equal(b, []string{"apart", "first", "new"}, b.names(dir))
		assert.Equal(b, []string{"other", "second"}, b.names(dir+"/apart"))
		assert.Equal(b, "moved", b.read(dir+"/new/inner/file"))
		b.output(guest("append", dir+"/apart/second", "3"))
		assert.Equal(b, "123", b.read(dir+"/first"))
		assert.Equal(b, "123", b.read(dir+"/new/third"))
	}
}

func sameFilesystem(e *env) {
	b := e.resumedWithLinks("same")
	b.renameAndAppend()
	require.NoError(e, b.Pause(e.ctx))
	e.resume(e.manager, "same", sandbox.Spec{}).assertRenamedAndLinked()
}

func salvagedRenames(e *env) {
	b := e.resumedWithLinks("salvaged")
	b.renameAndAppend()
	b.killTree(0)
	e.resume(e.manager, "salvaged", sandbox.Spec{}).assertRenamedAndLinked()
}

func sharedDiskLimit(e *env) {
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{Disk: 32 << 20}})
	require.NoError(e, b.Mount(e.ctx, sandbox.Mount{Path: "/data"}))
	b.output(guest("fill", "/big", "20"))
	assert.Contains(e, b.failure(guest("fill", "/data/big", "20")), "no space")
}

func watcherAfterPause(e *env) {
	b := e.create(e.namedWithVolume("watching", sandbox.Memory))
	b.write("/w/dir/old", "")
	b.write("/w/single", "")
	b.started(guest("watch", "/w/dir", "/v", "/w/single"))
	for _, change := range [][2]string{{"/w/dir/page", "page"}, {"/v/data", "data"}, {"/w/single", ""}} {
		require.NoError(e, b.Pause(e.ctx))
		b = e.resume(e.manager, "watching", sandbox.Spec{})
		running, err := b.Processes(e.ctx)
		require.NoError(e, err)
		require.Len(e, running, 1)
		seen := new(transcript)
		_, err = b.Attach(e.ctx, running[0].ID, sandbox.AttachOptions{Stdout: seen})
		require.NoError(e, err)

		b.output(guest("write", change[0], "x"))
		line := `changed "` + change[1] + `"`
		e.eventually("the watcher says "+line, func() bool { return strings.Contains(seen.String(), line) })
	}
}
