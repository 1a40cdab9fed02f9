package providertest

import (
	"context"
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

var snapshotCases = withPersistence(provider.Filesystem,
	newCase("AMountIsCopyOnWrite", copyOnWrite),
	newCase("MountsNest", nestedMounts),
	newCase("EveryKindOfFileComesBack", everyKindOfFile, provider.Subprocesses),
	newCase("AMountBelongsToTheUserAndCountsAsDisk", mountOwnerAndQuota, provider.DiskLimit),
	newCase("UnsyncedWritesAreKept", unsyncedWrites),
	newCase("ChangesToTheImageAreKept", imageChanges, provider.OCIImages),
	newCase("ChangesToTheHostImageAreKept", hostImageChanges, provider.HostImage),
	newCase("FilesAreTakenAtOneMoment", consistentSnapshot),
	newCase("AShellDoesNotNotice", shellDoesNotNotice, provider.Terminals),
	newCase("ALinkIsNotFollowed", linkInSnapshot, provider.Binds),
	newCase("ASecretIsRefused", secretInSnapshot, provider.Egress),
	newCase("ForksAreApart", forksAreApart),
)

func (e *env) store() *snapshot.Store {
	store, err := e.manager.Snapshots()
	require.NoError(e, err)
	return store
}

func (e *env) snapshotCount() int {
	list, err := e.store().List(e.ctx)
	require.NoError(e, err)
	return len(list)
}

func (b testSandbox) snapshot(opts sandbox.SnapshotOptions) snapshot.ID {
	b.Helper()
	id, err := b.Snapshot(b.ctx, opts)
	require.NoError(b, err)
	return id
}

func (b testSandbox) snapshotDir(dir string) snapshot.ID {
	return b.snapshot(sandbox.SnapshotOptions{Dir: dir})
}

func (b testSandbox) mount(id snapshot.ID, path string) {
	b.Helper()
	require.NoError(b, b.Mount(b.ctx, sandbox.Mount{Snapshot: id, Path: path}))
}

// describe lists all that a snapshot must keep of a guest's tree. It leaves out the times that the engine chose, if
// the engine cannot keep those to the nanosecond.
func (b testSandbox) describe(dir string) string {
	if !b.caps.Has(provider.ExactMetadata) {
		return b.output(guest("describe", dir, "set-times-only"))
	}
	return b.output(guest("describe", dir))
}

// diff describes each difference between two snapshots.
func (e *env) diff(from, to snapshot.ID) (lines []string) {
	changes, err := e.store().Diff(e.ctx, from, to)
	require.NoError(e, err)
	for _, change := range changes {
		lines = append(lines, fmt.Sprint(change.Op, " ", change.Path))
	}
	return lines
}

// copyOnWrite checks that changes to a mount give a new snapshot, and leave the mounted snapshot as it was.
func copyOnWrite(e *env) {
	source := e.createDefault()
	for _, name := range []string{
		"same", "edited", "gone", "moved", "dir/old", "dir/deep/old", "kept/inner", "becomes-dir",
	} {
		source.write("/project/"+name, name)
	}
	first := source.snapshotDir("/project")
	original := source.describe("/project")

	b := e.create(sandbox.Spec{Mounts: []sandbox.Mount{{Snapshot: first, Path: "/work"}}, Dir: "/work"})
	assert.Equal(e, original, b.describe("/work"))
	for _, change := range []string{
		"append edited +", "remove gone", "rename moved kept/moved", "remove dir", "mkdir dir", "write dir/new x",
		"remove becomes-dir", "mkdir becomes-dir",
	} {
		b.output(guest(strings.Fields(change)...))
	}
	second := b.snapshotDir(".")
	assert.Equal(e, []string{
		"modified becomes-dir", "removed dir/deep", "removed dir/deep/old", "added dir/new", "removed dir/old",
		"modified edited", "removed gone", "added kept/moved", "removed moved",
	}, e.diff(first, second))
	info, err := e.store().Get(e.ctx, second)
	require.NoError(e, err)
	assert.Equal(e, first, info.Parent)

	// A mount keeps working after its snapshot is removed.
	source.mount(first, "/first")
	source.mount(second, "/second")
	require.NoError(e, e.store().Remove(e.ctx, first))
	require.NoError(e, e.store().Remove(e.ctx, second))
	_, err = e.store().Collect(e.ctx)
	require.NoError(e, err)
	assert.Equal(e, original, source.describe("/first"))
	assert.Equal(e, b.describe("/work"), source.describe("/second"))
	assert.Empty(e, e.diff(b.snapshotDir("/work"), source.snapshotDir("/second")))

	assert.ErrorIs(e, b.Mount(e.ctx, sandbox.Mount{Snapshot: first, Path: "/other"}), sandbox.ErrNotFound)
	assert.ErrorIs(e, b.Mount(e.ctx, sandbox.Mount{Path: "/work"}), sandbox.ErrInvalid)
	assert.ErrorIs(e, b.Mount(e.ctx, sandbox.Mount{Path: "/proc/x"}), sandbox.ErrInvalid)
	assert.Error(e, b.Mount(e.ctx, sandbox.Mount{Path: "/work/same"}))
	_, err = b.Snapshot(e.ctx, sandbox.SnapshotOptions{Dir: "/work/absent"})
	assert.ErrorIs(e, err, os.ErrNotExist)
	assert.Equal(e, "same", b.output(guest("cat", "same")))
}

// nestedMounts checks mounts inside other mounts, in any order of the spec.
func nestedMounts(e *env) {
	source := e.createDefault()
	source.write("/app/main", "code")
	source.write("/app/deps/lib", "library")
	code := source.snapshot(sandbox.SnapshotOptions{Dir: "/app", Exclude: []string{"deps/"}})
	deps := source.snapshotDir("/app/deps")

	b := e.create(sandbox.Spec{
		Mounts: []sandbox.Mount{{Snapshot: deps, Path: "/app/deps"}, {Path: "/app/out"}, {Snapshot: code, Path: "/app"}},
	})
	b.write("/app/out/result", "42")
	b.write("/app/deps/lib", "patched")
	assert.Equal(e, []string{"modified lib"}, e.diff(deps, b.snapshotDir("/app/deps")))
	assert.Empty(e, e.diff(code, b.snapshot(sandbox.SnapshotOptions{Dir: "/app", Exclude: []string{"deps", "out"}})))
	assert.Equal(e, []string{"added deps", "added deps/lib", "added out", "added out/result"},
		e.diff(code, b.snapshotDir("/app")))

	next := e.create(sandbox.Spec{From: b.snapshot(sandbox.SnapshotOptions{})})
	assert.Equal(e, b.describe("/app"), next.describe("/app"))
}

// everyKindOfFile checks that each kind of file and metadata survives each kind of snapshot.
func everyKindOfFile(e *env) {
	exotic := guest("exotic")
	if e.caps.Has(provider.Users) {
		exotic.Args = append(exotic.Args, "owners")
	}
	if e.caps.Has(provider.ExtendedAttributes) {
		exotic.Args = append(exotic.Args, "attributes")
	}
	if e.caps.Has(provider.ExactMetadata) {
		exotic.Args = append(exotic.Args, "fifo")
	}
	if e.caps.Has(provider.ExactMetadata) && e.caps.Has(provider.Users) && os.Geteuid() == 0 {
		exotic.Args = append(exotic.Args, "capabilities")
	}
	b := e.create(sandbox.Spec{Dir: "/tree", Mounts: []sandbox.Mount{{Path: "/layer"}}})
	b.output(exotic)
	exotic.Dir = "/layer"
	b.output(exotic)
	walked := b.snapshotDir("/tree")
	changed := b.snapshotDir("/layer")
	whole := b.snapshot(sandbox.SnapshotOptions{})

	next := e.create(sandbox.Spec{
		From:   whole,
		Mounts: []sandbox.Mount{{Snapshot: walked, Path: "/walked"}, {Snapshot: changed, Path: "/changed"}},
	})
	assert.Equal(e, b.describe("/tree"), next.describe("/tree"))
	assert.Equal(e, b.describe("/tree"), next.describe("/walked"))
	assert.Equal(e, b.describe("/layer"), next.describe("/layer"))
	assert.Equal(e, b.describe("/layer"), next.describe("/changed"))
	for _, id := range []snapshot.ID{walked, changed, whole} {
		info, err := e.store().Get(e.ctx, id)
		require.NoError(e, err)
		assert.Less(e, info.Size, int64(1<<20), "holes are kept")
	}
}

// mountOwnerAndQuota checks that the sandbox's user can write to a mount, up to the disk limit.
func mountOwnerAndQuota(e *env) {
	spec := sandbox.Spec{
		Mounts: []sandbox.Mount{{Path: "/data"}},
		Dir:    "/data/inner",
		Limits: sandbox.Limits{Disk: 16 << 20},
	}
	if e.caps.Has(provider.Users) {
		spec.User = "app"
	}
	b := e.create(spec)
	b.output(guest("write", "/data/file", "x"))
	assert.Contains(e, b.stderrOfFailure(guest("fill", "big", "32")), "no space")
	assert.Equal(e, []string{"big"}, b.listNames("/data/inner"))
	b.snapshotDir("/data") // a full disk is no obstacle
}

// unsyncedWrites checks that a snapshot holds writes that were never synced.
func unsyncedWrites(e *env) {
	b := e.createDefault()
	count := fmt.Sprint(e.scaled(50, 500))
	b.output(guest("many", "/tmp/many", count))
	b.output(guest("many", "/var/many", count))
	id := b.snapshot(sandbox.SnapshotOptions{Labels: map[string]string{"stage": "built"}})
	next := e.create(sandbox.Spec{From: id})
	assert.Equal(e, b.describe("/tmp/many"), next.describe("/tmp/many"))
	assert.Equal(e, b.describe("/var/many"), next.describe("/var/many"))
	assert.Equal(e, []string{"many"}, next.listNames("/tmp"))

	info, err := e.store().Get(e.ctx, id)
	require.NoError(e, err)
	assert.Equal(e, map[string]string{"stage": "built"}, info.Labels)
	assert.ErrorIs(e, e.tryCreate(sandbox.Spec{From: snapshot.ID(strings.Repeat("0", 40))}), sandbox.ErrNotFound)
}

// imageChanges checks that edits and removals of an image's files are kept, and move to another image only with
// FilesOnly.
func imageChanges(e *env) {
	files := layer{
		file("i/gone", 0o644, ""), file("i/edited", 0o644, "old"), file("i/dir/old", 0o644, ""), file("i/later", 0o644, ""),
	}
	image := e.imageWith(ocispec.ImageConfig{}, files)
	b := e.create(sandbox.Spec{Image: image})
	b.output(shell("rm -r /i/gone /i/dir && guest mkdir /i/dir && echo new >/i/edited && echo '10.0.0.1 db' >>/etc/hosts"))
	first := b.snapshot(sandbox.SnapshotOptions{})

	b = e.create(sandbox.Spec{Image: image, From: first})
	b.output(shell("rm /i/later && touch /i/dir/new"))
	second := b.snapshot(sandbox.SnapshotOptions{})
	assert.Equal(e, []string{"added /i/dir/new", "removed /i/later"}, e.diff(first, second))

	patched := e.imageWith(ocispec.ImageConfig{}, files, layer{file("i/patch", 0o644, "")})
	err := e.tryCreate(sandbox.Spec{Image: patched, From: second})
	assert.ErrorIs(e, err, sandbox.ErrIncompatible)
	assert.ErrorContains(e, err, "the image is now")
	b = e.create(sandbox.Spec{Image: patched, From: second, FilesOnly: true})
	assert.Equal(e, "/i/dir/new /i/edited /i/patch new", b.output(shell("echo /i/dir/* /i/[e-z]* $(cat /i/edited)")))
	assert.Contains(e, b.read("/etc/hosts"), "10.0.0.1 db")
}

// hostImageChanges checks that changes to the host image are kept, and that their snapshot alone does not grant that
// image.
func hostImageChanges(e *env) {
	b := e.create(sandbox.Spec{Image: "host"})
	script := "echo tmp >/tmp/new; echo usr >/usr/new"
	want := "tmp\nusr"
	if os.Geteuid() == 0 {
		script += "; rm /usr/bin/env"
	}
	b.output(shell(script))
	id := b.snapshot(sandbox.SnapshotOptions{})
	_, err := e.manager.Create(e.ctx, sandbox.Spec{Isolation: e.Provider.Isolation(), From: id})
	assert.ErrorIs(e, err, sandbox.ErrInvalid, "a snapshot does not grant the host's files")

	b = e.create(sandbox.Spec{Image: "host", From: id})
	assert.Equal(e, want, b.output(shell("cat /tmp/new /usr/new")))
	assert.Equal(e, os.Geteuid() == 0, b.run(shell("test -e /usr/bin/env")).ExitCode != 0)
}

// consistentSnapshot checks that a snapshot shows all files as of one moment, while a command keeps writing.
func consistentSnapshot(e *env) {
	b := e.createDefault()
	b.output(guest("many", "/d/between", "100"))
	p, _ := b.startAndAwait(guest("churn", "/d/a", "/d/z"))
	var sizes [2]int64
	for range 3 {
		dir := filepath.Join(e.TempDir(), "d")
		require.NoError(e, e.store().Extract(e.ctx, b.snapshotDir("/d"), dir))
		for i, name := range []string{"a", "z"} {
			sizes[i] = int64(len(readText(e, filepath.Join(dir, name))))
		}
		assert.Contains(e, []int64{0, 1}, sizes[0]-sizes[1])
	}
	b.eventually("the writer goes on", func() bool { return b.lstat("/d/z").Size > sizes[1] })
	require.NoError(e, p.Kill(e.ctx))

	cancelled, cancel := context.WithCancel(e.ctx)
	cancel()
	before := e.snapshotCount()
	_, err := b.Snapshot(cancelled, sandbox.SnapshotOptions{})
	assert.ErrorIs(e, err, context.Canceled)
	assert.Equal(e, before, e.snapshotCount())
	b.output(guest("write", "/d/after", "x"))
}

// shellDoesNotNotice checks that the freeze for a snapshot does not disturb job control.
func shellDoesNotNotice(e *env) {
	b := e.createDefault()
	p, out := b.startAndAwait(sandbox.Cmd{
		Args:      []string{"sh", "-mc", "sh -c 'echo start; read word; echo $word'; echo status $?"},
		OpenStdin: true,
		Terminal:  &sandbox.WindowSize{},
	})
	stopped, _ := b.startAndAwait(guest("hang", "sleep"))
	require.NoError(e, stopped.Signal(e.ctx, sandbox.SIGSTOP))
	states := func() string { return b.output(shell("cat /proc/[0-9]*/stat | grep -c ') T '; true")) }
	b.eventually("it stops", func() bool { return states() == "1" })
	for range 5 {
		b.snapshotDir("/tmp")
	}
	assert.Equal(e, "1", states(), "what was stopped stays so")
	require.NoError(e, p.Input(e.ctx, []byte("typed\n")))
	b.wait(p)
	assert.Contains(e, out.String(), "typed\r\nstatus 0", "its job was not taken for suspended")
}

// linkInSnapshot checks that a snapshot stores a symbolic link, and not the host file that the link names.
func linkInSnapshot(e *env) {
	dir, _ := e.hostDir()
	b := e.withBind(dir, true)
	b.output(guest("symlink", "../canary", "l"))
	b.write("/outer/file", "x")
	b.mount(b.snapshotDir("/outer"), "/mounted")
	assert.Equal(e, "x", b.read("/mounted/file"), "a writable bind does not stop mounts")
	for _, id := range []snapshot.ID{b.snapshotDir("/mnt/work"), b.snapshot(sandbox.SnapshotOptions{})} {
		found, err := e.store().Scan(e.ctx, id, map[string]string{"canary": "alive"})
		require.NoError(e, err)
		assert.Empty(e, found)
	}
	b.mount(b.snapshotDir("/mnt/work"), "/copy")
	assert.Equal(e, "../canary", b.lstat("/copy/l").LinkTarget)
}

// secretInSnapshot checks that a snapshot is refused while a file holds a secret, even an encoded one.
func secretInSnapshot(e *env) {
	withoutSecret := e.createDefault()
	withoutSecret.write("/d/config", "key="+dummySecret)
	tainted := withoutSecret.snapshotDir("/d")

	b := e.create(sandbox.Spec{Egress: egress.Policy{Secrets: secretFor("api.test")}})
	before := e.snapshotCount()
	b.write("/d/placeholders", b.output(guest("env")))
	b.write("/d/.netrc", "Basic "+base64.StdEncoding.EncodeToString([]byte("x:"+dummySecret)))
	refused := func(opts sandbox.SnapshotOptions, where string) {
		_, err := b.Snapshot(e.ctx, opts)
		assert.ErrorIs(e, err, sandbox.ErrSecret)
		assert.ErrorContains(e, err, `KEY is in "`+where+`"`)
	}
	refused(sandbox.SnapshotOptions{}, "/d/.netrc")
	refused(sandbox.SnapshotOptions{Dir: "/d"}, "/d/.netrc")
	b.output(guest("remove", "/d/.netrc"))
	b.mount(tainted, "/m")
	refused(sandbox.SnapshotOptions{Dir: "/m"}, "/m/config")
	assert.Equal(e, before, e.snapshotCount())

	b.output(guest("remove", "/m/config"))
	b.snapshot(sandbox.SnapshotOptions{})
}

// fork makes n forks, and closes them when the case ends.
func (b testSandbox) fork(n int, opts sandbox.ForkOptions) (forks []testSandbox) {
	b.Helper()
	started, err := b.Fork(b.ctx, n, opts)
	require.NoError(b, err)
	require.Len(b, started, n)
	for _, sb := range started {
		forks = append(forks, b.wrap(sb))
	}
	return forks
}

// assertFilesAreSeparate has each sandbox append to the same files, which must hold "shared", and checks that each
// sees only its own change.
func (e *env) assertFilesAreSeparate(all []testSandbox, paths ...string) {
	for i, b := range all {
		for _, path := range paths {
			b.output(guest("append", path, fmt.Sprint(i)))
		}
	}
	for i, b := range all {
		for _, path := range paths {
			assert.Equal(e, fmt.Sprint("shared", i), b.read(path))
		}
	}
}

// forksAreApart checks that forks share no later changes, in the root, a mount or a volume.
func forksAreApart(e *env) {
	b := e.create(sandbox.Spec{
		Env:    map[string]string{"ROLE": "worker"},
		Mounts: []sandbox.Mount{{Path: "/m"}, {Path: "/v", Volume: "forked"}},
	})
	for _, path := range []string{"/file", "/m/file", "/v/file"} {
		b.write(path, "shared")
	}
	before := e.snapshotCount()
	forks := b.fork(2, sandbox.ForkOptions{})
	e.assertFilesAreSeparate(append(forks, b), "/file", "/m/file", "/v/file")
	assert.Contains(e, forks[1].output(guest("env")), "ROLE=worker")
	assert.Equal(e, before, e.snapshotCount())
}
