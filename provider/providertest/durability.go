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

var durabilityCases = append(withPersistence(provider.Filesystem,
	newCase("FilesOutliveTheirEngine", filesOutliveEngine, provider.DurableFiles, provider.Subprocesses),
	newCase("ALaterVolumeOutlivesItsEngine", laterVolumeOutlivesEngine, provider.DurableFiles, provider.Subprocesses),
	newCase("AResumedFilesystemIsTheSame", sameFilesystem, provider.ExactLayers),
	newCase("RenamesAndLinksAreSalvaged", salvagedRenames, provider.ExactLayers, provider.DurableFiles,
		provider.Subprocesses),
	newCase("TheRootAndMountsShareTheDiskLimit", sharedDiskLimit, provider.DiskLimit),
), withPersistence(provider.Memory,
	newCase("AWatcherGoesOnAfterAPause", watcherAfterPause),
)...)

// hostDiskCases returns the cases that look at the guest's files on this machine's disk.
func (s *suite) hostDiskCases() []testCase {
	if s.caps.Remote {
		return nil
	}
	cases := []testCase{newCase("FreedSpaceGoesBackToTheHost", freedSpace, provider.DiskLimit)}
	if os.Geteuid() == 0 { // it takes a filesystem of its own
		cases = append(cases, newCase("AFullHostDiskCorruptsNothing", fullHostDisk))
	}
	return withPersistence(provider.Filesystem, cases...)
}

// namedWithVolume returns a spec with both kinds of persistent layer: the root, and a volume at /v.
func (e *env) namedWithVolume(name string, level sandbox.Persistence) sandbox.Spec {
	return sandbox.Spec{
		Name: name, Persistence: level, Limits: e.smallLimits(), Mounts: []sandbox.Mount{{Path: "/v", Volume: name}},
	}
}

// persistentDirs has a directory in each layer of namedWithVolume.
var persistentDirs = []string{"/w", "/v"}

// killTree kills a sandbox's processes on the host except the first spared ones, and closes the sandbox. The first
// process is the supervisor.
func (b testSandbox) killTree(spared int) {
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

// filesOutliveEngine checks that unsaved writes survive a killed engine, whether or not the supervisor is killed
// too.
func filesOutliveEngine(e *env) {
	b := e.create(e.namedWithVolume("outlives", sandbox.Filesystem))
	want := ""
	for spared, text := range []string{"with the supervisor;", "without it;"} {
		want += text //nolint:modernize // there are two
		b.output(guest("mkdir", "/w"))
		for _, dir := range persistentDirs {
			b.output(guest("append", dir+"/file", text))
		}
		b.killTree(spared)

		b = e.resume(e.manager, "outlives", sandbox.Spec{})
		assert.Empty(e, b.Info().Losses)
		for _, dir := range persistentDirs {
			assert.Equal(e, want, b.read(dir+"/file"))
		}
	}
}

// laterVolumeOutlivesEngine checks the same of a volume that was mounted after the start.
func laterVolumeOutlivesEngine(e *env) {
	volume := sandbox.Mount{Path: "/v", Volume: "mounted-later"}
	b := e.create(sandbox.Spec{Limits: e.smallLimits()})
	require.NoError(e, b.Mount(e.ctx, volume))
	b.output(guest("write", "/v/file", "unsaved"))
	b.killTree(0)
	assert.Equal(e, "unsaved", e.create(sandbox.Spec{Mounts: []sandbox.Mount{volume}}).read("/v/file"))
}

// resumedWithLinks returns a sandbox whose lower layers have a directory, and a file with three names.
func (e *env) resumedWithLinks(name string) testSandbox {
	b := e.create(e.namedWithVolume(name, sandbox.Filesystem))
	for _, dir := range persistentDirs {
		b.write(dir+"/old/inner/file", "moved")
		b.write(dir+"/first", "1")
		b.write(dir+"/apart/other", "")
		b.output(guest("link", dir+"/first", dir+"/apart/second"))
		b.output(guest("link", dir+"/first", dir+"/old/third"))
	}
	require.NoError(e, b.Pause(e.ctx))
	return e.resume(e.manager, name, sandbox.Spec{})
}

// renameAndAppend renames the directory of resumedWithLinks, and writes to the file through one of its names.
func (b testSandbox) renameAndAppend() {
	for _, dir := range persistentDirs {
		b.output(guest("rename", dir+"/old", dir+"/new"))
		b.output(guest("append", dir+"/first", "2"))
		assert.Equal(b, "12", b.read(dir+"/apart/second"))
	}
}

// assertRenamedAndLinked checks that the changes of renameAndAppend were kept, and that the names still share one
// file.
func (b testSandbox) assertRenamedAndLinked() {
	for _, dir := range persistentDirs {
		assert.Equal(b, []string{"apart", "first", "new"}, b.listNames(dir))
		assert.Equal(b, []string{"other", "second"}, b.listNames(dir+"/apart"))
		assert.Equal(b, "moved", b.read(dir+"/new/inner/file"))
		b.output(guest("append", dir+"/apart/second", "3"))
		assert.Equal(b, "123", b.read(dir+"/first"))
		assert.Equal(b, "123", b.read(dir+"/new/third"))
	}
}

// sameFilesystem checks that renames and hard links in lower layers survive a pause.
func sameFilesystem(e *env) {
	b := e.resumedWithLinks("same")
	b.renameAndAppend()
	require.NoError(e, b.Pause(e.ctx))
	e.resume(e.manager, "same", sandbox.Spec{}).assertRenamedAndLinked()
}

// salvagedRenames checks that renames and hard links in lower layers survive a killed engine.
func salvagedRenames(e *env) {
	b := e.resumedWithLinks("salvaged")
	b.renameAndAppend()
	b.killTree(0)
	e.resume(e.manager, "salvaged", sandbox.Spec{}).assertRenamedAndLinked()
}

// sharedDiskLimit checks that writes to the root and to a mount count against one limit.
func sharedDiskLimit(e *env) {
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{Disk: 32 << 20}})
	require.NoError(e, b.Mount(e.ctx, sandbox.Mount{Path: "/data"}))
	b.output(guest("fill", "/big", "20"))
	assert.Contains(e, b.stderrOfFailure(guest("fill", "/data/big", "20")), "no space")
}

// watcherAfterPause checks that a program's inotify watches still work after its memory is resumed.
func watcherAfterPause(e *env) {
	b := e.create(e.namedWithVolume("watching", sandbox.Memory))
	b.write("/w/dir/old", "")
	b.write("/w/single", "")
	b.startAndAwait(guest("watch", "/w/dir", "/v", "/w/single"))
	for _, change := range [][2]string{{"/w/dir/page", "page"}, {"/v/data", "data"}, {"/w/single", ""}} {
		require.NoError(e, b.Pause(e.ctx))
		b = e.resume(e.manager, "watching", sandbox.Spec{})
		running, err := b.Processes(e.ctx)
		require.NoError(e, err)
		require.Len(e, running, 1)
		seen := new(syncBuffer)
		_, err = b.Attach(e.ctx, running[0].ID, sandbox.AttachOptions{Stdout: seen})
		require.NoError(e, err)

		b.output(guest("write", change[0], "x"))
		line := `changed "` + change[1] + `"`
		e.eventually("the watcher says "+line, func() bool { return strings.Contains(seen.String(), line) })
	}
}
