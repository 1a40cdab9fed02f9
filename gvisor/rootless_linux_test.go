package gvisor_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

// These cases are of what the supervisor does in place of root's overlays and disk.
func TestFilesWithoutRoot(t *testing.T) {
	runsc := testenv.Tool(t, "runsc")
	sidecars, _ := filepath.Glob(filepath.Join(filepath.Dir(runsc), "gvisor-bin"))
	testenv.RunRootless(t, func(t *testing.T) {
		testenv.Tool(t, "python3")
		m := openManager(t)
		for name, run := range map[string]func(*testing.T, *sandbox.Manager){
			"OwnersOutliveEveryProcess":      ownersOutliveEveryProcess,
			"OwnersComeBackWithMemory":       ownersComeBackWithMemory,
			"AUserCannotChangeAMark":         userCannotChangeMark,
			"ABindGetsNoMark":                bindGetsNoMark,
			"ARenamedDirectoryStaysOpen":     renamedDirectoryStaysOpen,
			"AWriteGoesToEveryNameThatStays": writeGoesToEveryName,
			"AnExchangeChargesForBothFiles":  exchangeChargesForBothFiles,
			"ARenamedLinkStaysGone":          renamedLinkStaysGone,
			"ARemovedFileIsNotListed":        removedFileIsNotListed,
			"ANewLinkIsTheSameFile":          newLinkIsTheSameFile,
			"AllThatTakesSpaceIsLimited":     allThatTakesSpaceIsLimited,
			"AMappingCannotFillTheHost":      mappingCannotFillHost,
		} {
			t.Run(name, func(t *testing.T) { run(t, m) })
		}
	}, append(sidecars, runsc)...)
}

// With no disk limit, root's files are in a directory of the host too.
func TestFilesWithoutADiskImage(t *testing.T) {
	testenv.NeedRoot(t)
	b := createNamed(t, openManager(t), sandbox.Spec{Limits: sandbox.Limits{Disk: sandbox.Unlimited}})
	b.shell(makeOwned)
	b.pauseAndResume()
	assert.Equal(t, owned+"\n"+owned, b.shell(listOwned))
}

func TestARemovedFileIsNotListed(t *testing.T) {
	testenv.NeedRoot(t)
	removedFileIsNotListed(t, openManager(t))
}

func openManager(t *testing.T) *sandbox.Manager {
	m, err := sandbox.Open(t.Context(), sandbox.Config{
		Providers: []provider.Provider{gvisor.New(gvisor.Options{Binary: testenv.Tool(t, "runsc")})},
		StateDir:  testenv.TempDir(t), CacheDir: testenv.CacheDir(t), MemoryDir: testenv.MemoryDir(t),
	})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	return m
}

// A named is a sandbox of the host's programs that has a volume at /v.
type named struct {
	sandbox.Sandbox
	t       *testing.T
	manager *sandbox.Manager
}

func createNamed(t *testing.T, m *sandbox.Manager, spec sandbox.Spec) *named {
	spec.Name, spec.Image = strings.ToLower(filepath.Base(t.Name())), "host"
	spec.Persistence = max(spec.Persistence, sandbox.Filesystem)
	spec.Mounts = []sandbox.Mount{{Path: "/v", Volume: spec.Name}}
	sb, err := m.Create(t.Context(), spec)
	require.NoError(t, err)
	b := &named{sb, t, m}
	t.Cleanup(func() { b.Close() })
	return b
}

func (b *named) resume() {
	b.t.Helper()
	sb, err := b.manager.Resume(b.t.Context(), b.Info().Name, sandbox.Spec{})
	require.NoError(b.t, err)
	b.Sandbox = sb
	assert.Empty(b.t, b.Info().Losses)
}

func (b *named) pauseAndResume() {
	b.t.Helper()
	require.NoError(b.t, b.Pause(b.t.Context()))
	b.resume()
}

func (b *named) runAs(user string, args ...string) string {
	b.t.Helper()
	result, err := b.Exec(b.t.Context(), sandbox.Cmd{Args: args, User: user, Dir: "/"})
	require.NoError(b.t, err)
	require.Zero(b.t, result.ExitCode, "%s", result.Stderr)
	return strings.TrimSpace(string(result.Stdout))
}

func (b *named) shell(script string) string {
	b.t.Helper()
	return b.runAs("0", "sh", "-ec", script)
}

// python has the function fails, which returns the name of the error that a call raises.
func (b *named) python(user, script string) string {
	b.t.Helper()
	return b.runAs(user, "python3", "-Sc", `
import errno, mmap, os
def fails(call: object, *args: object) -> str:
    try: call(*args)
    except OSError as e: return errno.errorcode[e.errno]
    return "nothing"
`+script)
}

const (
	makeOwned = `mkdir /w; for d in /w /v; do
		cd $d; mkdir dir; echo kept >file; ln -s file link; touch back
		chown 1000:2000 . dir file back; chown -h 3000:4000 link; chmod 4755 file; chown 0:0 back
	done`
	listOwned = `for d in /w /v; do cd $d; echo $(stat -c '%u:%g:%a' . dir file link back) $(cat file); done`
	owned     = "1000:2000:755 1000:2000:755 1000:2000:4755 3000:4000:777 0:0:644 kept"
)

func ownersOutliveEveryProcess(t *testing.T, m *sandbox.Manager) {
	b := createNamed(t, m, sandbox.Spec{})
	b.shell(makeOwned)
	// The second time, the files are copied up from the save.
	for _, script := range []string{"true", "for d in /w /v; do cd $d; touch -h . dir link; mv file f; mv f file; done"} {
		b.shell(script)
		processes := testenv.ProcessesOf(b.Info().ID)
		require.NotEmpty(t, processes)
		for _, pid := range processes {
			testenv.Kill(pid)
		}
		<-b.Done()
		require.NoError(t, b.Close())
		b.resume()
		assert.Equal(t, owned+"\n"+owned, b.shell(listOwned))
	}
	b.shell("if [ -d /usr/local/bin ]; then touch /usr/local/bin/installed; fi")
	b.runAs("1000", "touch", "/w/dir/mine", "/v/mine")
	assert.Equal(t, "EACCES", b.python("1001", `print(fails(open, "/v/file", "w"))`))
}

func ownersComeBackWithMemory(t *testing.T, m *sandbox.Manager) {
	b := createNamed(t, m, sandbox.Spec{Persistence: sandbox.Memory})
	b.shell(makeOwned)
	for range 2 {
		b.pauseAndResume()
		assert.Equal(t, owned+"\n"+owned, b.shell(listOwned))
		b.shell("touch -h /w/link /v/link /w/file /v/file")
	}
}

func userCannotChangeMark(t *testing.T, m *sandbox.Manager) {
	b := createNamed(t, m, sandbox.Spec{})
	assert.Equal(t, "EPERM ENODATA ENODATA EPERM ['user.own']", b.python("1000:1000", `
os.chdir("/tmp")
open("file", "w").close()
os.setxattr("file", "user.own", b"x")
os.utime("file", (1 << 33, 1))
os.symlink("file", "link")
os.utime("link", (1 << 33, 1), follow_symlinks=False)
mark = "user.sandbox.owner"
print(fails(os.setxattr, "file", mark, b"0:0"), fails(os.removexattr, "file", mark), fails(os.getxattr, "file", mark),
    fails(os.chown, "file", 0, 0), os.listxattr("file"))`))
	b.pauseAndResume()
	assert.Equal(t, "1000:1000:1\n1000:1000:1", b.shell("stat -c %u:%g:%Y /tmp/file /tmp/link"))
}

func bindGetsNoMark(t *testing.T, m *sandbox.Manager) {
	dir := t.TempDir()
	b := createNamed(t, m, sandbox.Spec{
		Binds: []sandbox.Bind{{Host: dir, Guest: "/bind", Writable: true}}, Limits: sandbox.Limits{Disk: 4 << 20},
	})
	assert.Equal(t, "0", b.shell("cd /bind; head -c 8M /dev/zero >file; chown 1000 file || true; stat -c %u file"))
	size, err := unix.Listxattr(filepath.Join(dir, "file"), nil)
	require.NoError(t, err)
	assert.Zero(t, size)
	info, err := os.Stat(filepath.Join(dir, "file"))
	require.NoError(t, err)
	assert.EqualValues(t, 8<<20, info.Size(), "the limit does not cover a bind")
}

func renamedDirectoryStaysOpen(t *testing.T, m *sandbox.Manager) {
	b := createNamed(t, m, sandbox.Spec{})
	b.shell(`cd /v; mkdir -p old/inner old/many full/x empty; echo 1 >old/inner/file; ln -s file old/inner/link
		(cd old/many; seq 200 | xargs touch); chown -hR 7:8 old; chmod 750 old/inner; touch -d @5 old/inner`)
	b.pauseAndResume()
	assert.Equal(t, "ENOTEMPTY /v/empty/inner 5", b.python("0", `
os.chdir("/v/old/inner")
held = open("file")
refusal = fails(os.rename, "/v/old", "/v/full")
os.rename("/v/old", "/v/empty")
modified = os.stat(".").st_mtime
with open("file", "a") as f: f.write("2")
open("new", "w").close()
assert held.read() == "1\n2"
print(refusal, os.getcwd(), int(modified))`))
	b.pauseAndResume()
	assert.Equal(t, "empty full file link new 7:8:750 7:8:777 200 1 2", b.shell(`cd /v; echo $(ls) $(ls empty/inner) \
		$(stat -c %u:%g:%a empty/inner empty/inner/link) $(ls empty/many | wc -l) $(cat empty/inner/file)`))
}

func writeGoesToEveryName(t *testing.T, m *sandbox.Manager) {
	b := createNamed(t, m, sandbox.Spec{})
	b.shell(`cd /v; for f in a b c; do echo 1 >${f}1; ln ${f}1 ${f}2; ln ${f}1 ${f}3; done`)
	b.pauseAndResume()
	// gVisor holds each file by the name that it met first. The last name is met only after the file was copied up.
	b.shell(`cd /v; cat a1 a2 b1 b2 c1 c2
		rm a1; echo 2 >>a2; echo 3 >>a3; echo 4 >>a2
		mv b2 b4; echo 2 >>b1; echo 3 >>b3
		chown 9 c2; echo 2 >c3`)
	const list = `cd /v; echo $(cat a2 a3 b1 b3 b4 c1 c2 c3) $(stat -c %u c1 c3)`
	const want = "1 2 3 4 1 2 3 4 1 2 3 1 2 3 1 2 3 2 2 2 9 9"
	assert.Equal(t, want, b.shell(list))
	b.pauseAndResume()
	assert.Equal(t, want, b.shell(list))
}

func exchangeChargesForBothFiles(t *testing.T, m *sandbox.Manager) {
	b := createNamed(t, m, sandbox.Spec{Limits: sandbox.Limits{Disk: 4 << 20}})
	b.shell("head -c 3M /dev/urandom >/v/lower")
	b.pauseAndResume()
	b.shell("head -c 2M /dev/urandom >/v/upper")
	assert.Equal(t, "ENOSPC", b.python("0", `
import ctypes
ctypes.CDLL(None, use_errno=True).renameat2(0, b"/v/upper", 0, b"/v/lower", 2)
print(errno.errorcode.get(ctypes.get_errno()))`))
}

func renamedLinkStaysGone(t *testing.T, m *sandbox.Manager) {
	b := createNamed(t, m, sandbox.Spec{})
	b.shell("cd /v; echo 1 >a; ln a b; ln a c")
	const list = `print(*(name for name in "abc" if os.path.exists("/v/" + name)), *sorted(os.listdir("/v")))`
	assert.Equal(t, "b c b c", b.python("0", `os.rename("/v/a", "/v/b"); `+list))
	b.pauseAndResume()
	assert.Equal(t, "c c", b.python("0", `os.rename("/v/b", "/v/c"); `+list))
	b.pauseAndResume()
	assert.Equal(t, "c c", b.python("0", list))
}

// The save then has a whiteout in a directory that the image lacks.
func removedFileIsNotListed(t *testing.T, m *sandbox.Manager) {
	b := createNamed(t, m, sandbox.Spec{})
	b.shell("mkdir /w; touch /w/gone /w/kept")
	b.pauseAndResume()
	b.shell("rm /w/gone")
	b.pauseAndResume()
	assert.Equal(t, "['kept'] []", b.python("0", `print(os.listdir("/w"), os.listxattr("/w"))`))
	b.shell("rm /w/kept; rmdir /w")
}

func newLinkIsTheSameFile(t *testing.T, m *sandbox.Manager) {
	b := createNamed(t, m, sandbox.Spec{})
	b.shell("echo 1 >/v/old")
	b.pauseAndResume()
	assert.Equal(t, "1 2 3", b.shell("cd /v; ln old new; echo 2 >>old; echo 3 >>new; [ old -ef new ]; echo $(cat old)"))
}

func allThatTakesSpaceIsLimited(t *testing.T, m *sandbox.Manager) {
	const limit = 4 << 20
	b := createNamed(t, m, sandbox.Spec{Limits: sandbox.Limits{Disk: limit}})
	b.shell("head -c 3M /dev/urandom >/v/lower")
	usage, err := b.Usage(t.Context())
	require.NoError(t, err)
	assert.InDelta(t, 3<<20, usage.Disk, 256<<10)
	b.pauseAndResume()

	assert.Equal(t, strings.Repeat("ENOSPC ", 5)+"nothing nothing", b.python("0", `
def many() -> None:
    for i in range(2000): open(f"/tmp/{i}", "w").close()
deleted = os.open("/deleted", os.O_CREAT | os.O_RDWR)
os.unlink("/deleted")
os.write(deleted, bytes(3 << 20))
os.ftruncate(deleted, 1 << 30)
other = os.open("/v/other", os.O_CREAT | os.O_RDWR)
seen = [
    fails(os.posix_fallocate, other, 0, 2 << 20), fails(os.pwrite, other, bytes(2 << 20), 1 << 40),
    fails(os.chmod, "/v/lower", 0o600), fails(many), fails(os.mkdir, "/v/dir"),
    fails(os.pwrite, deleted, b"replaced", 0),
]
os.close(deleted)
print(*seen, fails(os.posix_fallocate, other, 0, 2 << 20))`))
}

func mappingCannotFillHost(t *testing.T, m *sandbox.Manager) {
	b := createNamed(t, m, sandbox.Spec{Limits: sandbox.Limits{Disk: 4 << 20}})
	b.shell("echo kept >/v/file")
	_, err := b.Exec(t.Context(), sandbox.Cmd{Args: []string{"python3", "-Sc", `
import mmap, os, time
fd = os.open("/sparse", os.O_CREAT | os.O_RDWR)
os.ftruncate(fd, 64 << 20)
pages = mmap.mmap(fd, 0)
for at in range(0, 64 << 20, 4096): pages[at] = 1
time.sleep(60)`}})
	require.ErrorIs(t, err, sandbox.ErrDead)
	<-b.Done()
	assert.ErrorContains(t, b.Err(), "past its disk limit of 4 MiB")
	require.NoError(t, b.Close())
	b.resume()
	assert.Equal(t, "kept", b.shell("rm /sparse; cat /v/file"))
}
