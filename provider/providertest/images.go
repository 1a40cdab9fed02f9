package providertest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

var imageCases = []testCase{
	newCase("TheConfigurationIsObeyed", imageConfig, provider.OCIImages, provider.Users),
	newCase("CreatedParentsBelongToTheUser", createdParents, provider.OCIImages, provider.Users),
	newCase("Whiteouts", whiteouts, provider.OCIImages),
	newCase("AttributesAreKeptOrAdmitted", attributes, provider.OCIImages),
	newCase("ManyLayers", manyLayers, provider.OCIImages),
	newCase("ChangesStayInTheSandbox", privateChanges),
	newCase("ADirectory", dirImage, provider.DirImages),
	newCase("TheHost", hostImage, provider.HostImage),
	newCase("ABadOneLeavesNothing", badImages),
}

// cacheCases returns the cases that look at this machine's cache, which a relayed engine does not use.
func (s *suite) cacheCases() []testCase {
	if _, isRelayed := s.Provider.(provider.Relayed); isRelayed {
		return nil
	}
	return withPersistence(provider.Filesystem,
		newCase("TheCacheIsTrimmedToWhatIsNeeded", trimmedCache, provider.OCIImages))
}

type layer = []imagetest.Entry

var file = imagetest.File

// imageConfig checks that an image's variables, user and directory apply in a created, a claimed and a forked
// sandbox.
func imageConfig(e *env) {
	image := e.imageWith(
		ocispec.ImageConfig{
			Env:        []string{"PATH=/opt/x/bin:/bin", "FOO=1", "BAR=image"},
			User:       "app",
			WorkingDir: "/no/layer",
		},
		layer{file("opt/x/bin/tool", 0o755, "#!/bin/sh\necho tool")})
	spec := e.withDefaults(sandbox.Spec{Image: image, Env: map[string]string{"BAR": "sandbox"}, Limits: e.smallLimits()})
	all := []testSandbox{e.create(spec)}
	all = append(all, e.claim(e.pool(e.manager, sandbox.PoolConfig{Spec: spec, Max: 1}), sandbox.Claim{}))
	if e.caps.Persistence == provider.Memory {
		all = append(all, all[0].fork(1, sandbox.ForkOptions{Memory: true})...)
	}
	for _, b := range all {
		assert.Equal(e, "1234 4321 /no/layer /home/app 1 sandbox",
			b.output(shell("touch mine && echo $(id -G) $PWD $HOME $FOO $BAR")))
		assert.Equal(e, "tool", b.output(sandbox.Cmd{Args: []string{"tool"}}))
		assert.Equal(e, "app", b.Info().User)
		assert.Contains(e, b.Info().ImageID, "sha256:")
	}
}

// createdParents checks that the directories that a write creates belong to the sandbox's user.
func createdParents(e *env) {
	b := e.create(sandbox.Spec{
		Image: e.imageWith(ocispec.ImageConfig{User: "app"}, layer{file("srv/", 0o755, "").OwnedBy(appID)},
			layer{file("srv/unlisted-parent", 0o644, "")}),
	})
	if b.lstat("/srv").UID != appID {
		require.False(e, e.caps.Has(provider.Users) && e.caps.Has(provider.Binds), "the image's owner was lost")
		require.NotEmpty(e, b.Info().Caveats, "the owner was lost without a word")
		require.NoError(e, b.files.As("root").Chmod(e.ctx, "/srv", 0o777))
	}
	require.NoError(e, b.files.WriteFile(e.ctx, "/srv/a/b/run.sh", []byte("#!/bin/sh\n"), 0o755))
	b.output(shell("/srv/a/b/run.sh && touch /srv/a/b/x && rm -r /srv/a"))
}

// whiteouts checks that a layer's removals apply, in either order of the layer's entries.
func whiteouts(e *env) {
	lower := layer{
		file("t/d/old", 0o644, ""), file("t/d/sub/old", 0o644, ""), file("t/gone", 0o644, ""), file("t/again/old", 0o644, ""),
	}
	upper := layer{
		file("t/d/new", 0o644, ""), file("t/d/.wh..wh..opq", 0, ""), file("t/.wh.gone", 0, ""),
		file("t/.wh.again", 0, ""), file("t/again/new", 0o644, ""),
	}
	if e.caps.Remote {
		// containerd unpacks the image, and does not accept a layer that both removes and creates a name.
		upper[3] = file("t/again/.wh..wh..opq", 0, "")
	} else {
		// This whiteout hides nothing. It is left out for containerd, which would list it as a file.
		upper = append(upper, file("t/again/.wh.old", 0, ""))
	}
	for range 2 {
		b := e.create(sandbox.Spec{
			Image: e.imageWith(ocispec.ImageConfig{}, lower, upper, layer{file("t/d/later", 0o644, "")}),
		})
		assert.Equal(e, []string{"again", "d"}, b.listNames("/t"))
		assert.Equal(e, []string{"later", "new"}, b.listNames("/t/d"))
		assert.Equal(e, []string{"new"}, b.listNames("/t/again"))
		slices.Reverse(upper)
	}
}

// attributes checks that an image's modes, links, owners and extended attributes are kept, or that a caveat says
// what was lost.
func attributes(e *env) {
	const netBindService = "\x01\x00\x00\x02\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	three := imagetest.Link("t/three", "t/sealed/child", 0o644)
	if e.caps.Remote { // containerd unpacks the image, and does not accept a link to a lower layer
		three = file("t/three", 0o644, "first")
	}
	b := e.create(sandbox.Spec{Image: e.imageWith(ocispec.ImageConfig{}, layer{
		file("t/capable", 0o755, "").WithXattr("security.capability", netBindService),
		file("t/noted", 0o444, "").WithXattr("user.note", "hi"),
		file("t/setuid", 0o4755, ""), file("t/owned", 0o640, "").OwnedBy(appID),
		file("t/shared/", 0o1777, ""), file("t/sealed/", 0o555, ""), file("t/sealed/child", 0o644, "first"),
		file("t/frozen", 0o444, "").OwnedBy(appID),
		file("t/one", 0o644, "linked"), imagetest.Link("t/two", "t/one", 0o644),
	}, layer{
		imagetest.Link("t/frozen-too", "t/frozen", 0o444).OwnedBy(appID),
		file("t/shared/unlisted-parent", 0o644, ""), file("t/sealed/later", 0o644, ""), three,
	})})
	assert.Equal(e, fs.ModeSetuid|0o755, b.lstat("/t/setuid").Mode)
	assert.Equal(e, fs.ModeDir|fs.ModeSticky|0o777, b.lstat("/t/shared").Mode)
	assert.Equal(e, fs.ModeDir|0o555, b.lstat("/t/sealed").Mode)
	assert.Equal(e, []string{"child", "later"}, b.listNames("/t/sealed"))
	assert.Equal(e, "first", b.read("/t/three"))
	assert.Equal(e, fs.FileMode(0o444), b.lstat("/t/frozen-too").Mode)
	inodes := strings.Fields(b.output(shell("stat -c %i /t/one /t/two")))
	assert.Equal(e, inodes[0], inodes[1])

	keptOrAdmitted := func(kept bool, word string) {
		assert.True(e, kept || strings.Contains(strings.Join(b.Info().Caveats, " "), word), "lost, and no caveat says %q",
			word)
	}
	xattr := func(path, name string) string { return string(b.run(guest("xattr", path, name)).Stdout) }
	keptOrAdmitted(b.lstat("/t/owned").UID == appID, "belong to")
	keptOrAdmitted(xattr("/t/noted", "user.note") == "6869\n", "extended attributes")
	keptOrAdmitted(strings.Contains(xattr("/t/capable", "security.capability"), "00040000"), "capabilities")
}

// manyLayers checks that all the layers of a deep image apply, in order.
func manyLayers(e *env) {
	var layers []layer
	for i := range e.scaled(20, 126) {
		layers = append(layers, layer{file("top", 0o644, fmt.Sprint(i)), file(fmt.Sprint("each/", i), 0o644, "")})
	}
	b := e.create(sandbox.Spec{Image: e.imageWith(ocispec.ImageConfig{}, layers...)})
	assert.Equal(e, fmt.Sprint(len(layers)-1), b.read("/top"))
	assert.Len(e, b.listNames("/each"), len(layers))
}

// privateChanges checks that one sandbox's writes are not seen by another of the same image.
func privateChanges(e *env) {
	first := e.createDefault()
	second := e.createDefault()
	assert.Empty(e, first.listNames("/tmp"))
	first.write("/tmp/mine", "x")
	first.write("/etc/passwd", "changed")
	for _, other := range []testSandbox{second, e.createDefault()} {
		assert.Empty(e, other.listNames("/tmp"))
		data, _ := other.files.ReadFile(e.ctx, "/etc/passwd")
		assert.NotEqual(e, "changed", string(data))
	}
}

// dirImage checks that a sandbox never changes the directory that is its image.
func dirImage(e *env) {
	dir := e.TempDir()
	require.NoError(e, e.createDefault().files.CopyOut(e.ctx, "/bin", filepath.Join(dir, "bin")))
	b := e.create(sandbox.Spec{Image: "dir:" + dir})
	b.output(shell("echo new >/bin/new && rm /bin/guest"))
	assert.NoFileExists(e, filepath.Join(dir, "bin", "new"))
	assert.FileExists(e, filepath.Join(dir, "bin", "guest"))
	top, err := os.ReadDir(dir)
	require.NoError(e, err)
	assert.Len(e, top, 1, "no mount point is made in the directory")
}

// hostImage checks that the host image has the host's programs, and none of its private files.
func hostImage(e *env) {
	b := e.create(sandbox.Spec{Image: "host"})
	assert.Equal(e, "42", b.output(shell("echo $((6*7)) >/tmp/answer; cat /tmp/answer")))
	assert.Empty(e, b.listNames("/root"))
	assert.Equal(e, []string{"user"}, b.listNames("/home"))
	for _, path := range []string{
		"/usr/src", "/usr/local/etc", "/etc/shadow", "/etc/ssl/private", "/etc/machine-id", "/var/log", e.stateDir,
	} {
		_, err := b.files.Lstat(e.ctx, path)
		assert.ErrorIs(e, err, fs.ErrNotExist, path)
	}
	// The host's own private files, where it has any, stay unread.
	for _, dir := range []string{"/usr/bin", "/usr/lib", "/usr/libexec", "/usr/sbin"} {
		_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || strings.Count(path, "/") > 4 {
				return fs.SkipDir
			}
			if info, err := entry.Info(); err == nil && info.Mode().IsRegular() && info.Mode()&0o004 == 0 {
				_, err := b.files.ReadFile(e.ctx, path)
				assert.True(e, errors.Is(err, fs.ErrPermission) || errors.Is(err, fs.ErrNotExist), "%s: %v", path, err)
			}
			return nil
		})
	}
}

// badImages checks the errors for missing and malformed images, and that those leave nothing in the state directory.
func badImages(e *env) {
	dir := e.TempDir()
	bad := map[string]error{}
	if e.caps.Has(provider.WasmImages) {
		require.NoError(e, os.WriteFile(filepath.Join(dir, "cut.wasm"), []byte("\x00asm\x01\x00\x00\x00\x01\x7f"), 0o644))
		bad[filepath.Join(dir, "cut.wasm")] = sandbox.ErrBadImage
		bad[filepath.Join(dir, "none.wasm")] = sandbox.ErrImageNotFound
	}
	if e.caps.Has(provider.OCIImages) {
		bad["oci:"+dir] = sandbox.ErrImageNotFound
		bad[e.image+"-other"] = sandbox.ErrImageNotFound
		bad[e.imageWith(ocispec.ImageConfig{}, layer{file("../escape", 0o644, "")})] = sandbox.ErrBadImage
		bad[imagetest.Write(e, imagetest.Image{Layers: [][]byte{[]byte("not an archive")}})] = sandbox.ErrBadImage
	}
	for image, want := range bad {
		_, err := e.manager.Create(e.ctx, e.withDefaults(sandbox.Spec{Image: image}))
		assert.ErrorIs(e, err, want, image)
	}
	assert.Empty(e, testenv.Leftovers(e, e.stateDir))
}

// trimmedCache checks that the cache drops an image only when no sandbox or save needs the image.
func trimmedCache(e *env) {
	cfg := sandbox.Config{
		Providers:       []provider.Provider{e.Provider},
		StateDir:        testenv.TempDir(e),
		CacheDir:        testenv.TempDir(e),
		MaxCache:        1,
		CollectInterval: 50 * time.Millisecond,
	}
	m, err := sandbox.Open(e.ctx, cfg)
	require.NoError(e, err)
	defer m.Close()
	layers := func() int {
		entries, _ := os.ReadDir(filepath.Join(cfg.CacheDir, "images", "layers"))
		return len(entries)
	}
	spec := sandbox.Spec{
		Image:  e.imageWith(ocispec.ImageConfig{}, layer{file("own", 0o644, "own")}),
		Limits: e.smallLimits(),
	}
	require.NoError(e, e.createIn(m, spec).Close())
	e.eventually("the manager trims the cache by itself", func() bool { return layers() == 0 })

	spec.Persistence = sandbox.Filesystem
	b := e.createIn(m, spec)
	for _, step := range []func() error{func() error { return nil }, b.Close} {
		require.NoError(e, step())
		_, err = m.Collect(e.ctx)
		require.NoError(e, err)
		assert.Equal(e, 2, layers(), "a sandbox holds its image, and so does its save")
	}
	require.NoError(e, m.Remove(e.ctx, b.Info().Name))
	e.eventually("the image goes with the name", func() bool { return layers() == 0 })
}
