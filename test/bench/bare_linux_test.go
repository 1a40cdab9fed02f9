package bench

import (
	"crypto/rand"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/containerd/containerd/v2/contrib/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// bareRuntime is runc or runsc without the library. Its bundle is the one that the runtime's own `spec` command
// makes, over the engine's root: no limits, no user namespace, no seccomp filter and nothing writable.
type bareRuntime struct {
	b      *testing.B
	args   []string
	bundle string
}

func (e engine) bareRuntime(process ...string) bareRuntime {
	b, state := e.b, testenv.TempDir(e.b)
	r := bareRuntime{b: b, bundle: testenv.TempDir(b), args: []string{testenv.Tool(b, e.program), "--root", state}}
	if e.program == "runsc" {
		r.args = append(r.args, "--network=none")
		b.Cleanup(func() { _ = unix.Unmount(filepath.Join(state, "null-netns"), unix.MNT_DETACH) })
	}
	r.run("spec")
	r.edit(func(spec *specs.Spec) {
		spec.Root.Path, spec.Process.Args, spec.Process.Terminal = e.rootfs(), process, false
	})
	return r
}

func (r bareRuntime) edit(change func(*specs.Spec)) {
	path := filepath.Join(r.bundle, "config.json")
	data, err := os.ReadFile(path)
	require.NoError(r.b, err)
	var spec specs.Spec
	require.NoError(r.b, json.Unmarshal(data, &spec))
	change(&spec)
	data, err = json.Marshal(spec)
	require.NoError(r.b, err)
	require.NoError(r.b, os.WriteFile(path, data, 0o644))
}

// confine asks the runtime itself for a user namespace, a seccomp filter and limits like ours.
func confine(spec *specs.Spec) {
	linux, limits := spec.Linux, sandbox.DefaultLimits()
	ids := []specs.LinuxIDMapping{{HostID: 1 << 30, Size: 1 << 16}}
	linux.Namespaces = append(linux.Namespaces, specs.LinuxNamespace{Type: specs.UserNamespace})
	linux.UIDMappings = ids
	linux.GIDMappings = ids
	linux.Seccomp = seccomp.DefaultProfile(spec)
	linux.Seccomp.Architectures = linux.Seccomp.Architectures[:1]
	linux.Resources.Memory = &specs.LinuxMemory{Limit: &limits.Memory}
	linux.Resources.Pids = &specs.LinuxPids{Limit: new(int64(limits.Processes))}
	linux.Resources.CPU = &specs.LinuxCPU{Period: new(uint64(100_000)), Quota: new(int64(limits.CPUs * 100_000))}
	spec.Mounts = slices.DeleteFunc(spec.Mounts, func(m specs.Mount) bool { return m.Type == "cgroup" }) // as we have none
}

func (r bareRuntime) command(args ...string) *exec.Cmd {
	cmd := exec.Command(r.args[0], slices.Concat(r.args[1:], args)...) //nolint:noctx // it also runs in clean-ups
	cmd.Dir, cmd.Stderr = r.bundle, os.Stderr
	return cmd
}

func (r bareRuntime) run(args ...string) { require.NoError(r.b, r.command(args...).Run()) }

func (r bareRuntime) coldStart() benchSide { return always(func() { r.run("run", newID()) }) }

// detach starts a container whose standard input and output are one end of a socket pair, and returns the other.
func (r bareRuntime) detach(verb ...string) (id string, stream *os.File, remove func()) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(r.b, err)
	stream, theirs := os.NewFile(uintptr(ends[0]), "guest"), os.NewFile(uintptr(ends[1]), "host")
	defer theirs.Close()
	id = newID()
	cmd := r.command(append(verb, "--detach", id)...)
	cmd.Stdin, cmd.Stdout = theirs, theirs
	require.NoError(r.b, cmd.Run())
	return id, stream, func() {
		r.run("delete", "--force", id)
		stream.Close()
	}
}

func newID() string { return "bench-" + rand.Text() }
