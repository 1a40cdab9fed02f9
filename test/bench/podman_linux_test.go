package bench

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/snapshot"
)

// podman is Podman on runc, with its defaults but for two: it has no network, as ours has none, and keeps no events.
// All that it stores is in a temporary directory.
type podman struct {
	b      *testing.B
	args   []string
	rootfs string
}

// newPodman returns a Podman whose containers have a writable overlay on the directory rootfs.
func newPodman(b *testing.B, rootfs string) podman {
	dir := testenv.TempDir(b)
	p := podman{b: b, rootfs: rootfs, args: []string{
		testenv.Tool(b, "podman"), "--root", dir + "/root", "--runroot", dir + "/run", "--tmpdir", dir + "/tmp",
		"--network-config-dir", dir + "/networks", "--cgroup-manager", "cgroupfs", "--events-backend", "none",
		"--runtime", testenv.Tool(b, "runc"),
	}}
	b.Cleanup(func() {
		p.run("rm", "--all", "--force", "--time", "0")
		mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
		assert.NoError(b, err)
		for _, mount := range slices.Backward(mounts) {
			assert.NoError(b, unix.Unmount(mount.Mountpoint, unix.MNT_DETACH))
		}
	})
	return p
}

func (p podman) run(args ...string) string {
	cmd := exec.Command(p.args[0], slices.Concat(p.args[1:], args)...) //nolint:noctx // it also runs in clean-ups
	var stderr strings.Builder
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	require.NoError(p.b, err, &stderr)
	return strings.TrimSpace(string(output))
}

// container calls `podman run` with options. The limits are lowered because Podman's own are above what a container
// that runs the benchmarks may have.
func (p podman) container(options []string, command ...string) string {
	return p.run(slices.Concat([]string{"run"}, options, []string{
		"--network", "none", "--ulimit", "nofile=16384:16384", "--ulimit", "nproc=4096:4096", "--rootfs", p.rootfs + ":O",
	}, command)...)
}

func (p podman) coldStart() benchSide {
	return always(func() { p.container([]string{"--rm"}, "true") })
}

// checkpointing saves the memory of a container that holds size random bytes, and leaves it running.
func (p podman) checkpointing(size int) benchSide {
	// Without this, CRIU would lock the network with a firewall's programs, though the container has none.
	config := filepath.Join(testenv.TempDir(p.b), "criu.conf")
	require.NoError(p.b, os.WriteFile(config, []byte("network-lock skip\n"), 0o644))
	return func() (_, _ func()) {
		id := p.container([]string{"--detach", "--annotation", "org.criu.config=" + config}, work("hold", size)...)
		for deadline := time.Now().Add(time.Minute); p.run("logs", id) == ""; {
			require.True(p.b, time.Now().Before(deadline), "the container has not filled its memory")
		}
		return func() { p.run("container", "checkpoint", "--leave-running", id) },
			func() { p.run("rm", "--force", "--time", "0", id) }
	}
}

// snapshottingMemory is the same for a sandbox. Its memory is also scanned for secrets, encrypted and synced.
func (e engine) snapshottingMemory(size int) benchSide {
	return func() (_, _ func()) {
		sb := e.startHolder(size).Sandbox
		var id snapshot.ID
		return func() { id = e.snapshot(sb, sandbox.SnapshotOptions{Memory: true}) }, func() {
			e.close(sb)
			e.discard(id)
		}
	}
}

// BenchmarkPodman sets the library on runc against what a user might choose instead, on the same runc and CRIU.
func BenchmarkPodman(b *testing.B) {
	run := func(name string, compare func(*testing.B, engine, podman)) {
		b.Run(name, func(b *testing.B) {
			e := onRuntime(b, "runc")
			compare(b, e, newPodman(b, e.rootfs()))
		})
	}
	run("CreateRunClose", func(b *testing.B, e engine, p podman) {
		comparedWith("podman run").compare(b, e.cycle(runTrue), p.coldStart())
	})
	run("Exec", func(b *testing.B, e engine, p podman) {
		id := p.container([]string{"--detach"}, "sleep", "3600")
		comparedWith("podman exec").compare(b, e.running("true"), always(func() { p.run("exec", id, "true") }))
	})
	checkpoint := func(mebibytes int) func(*testing.B, engine, podman) {
		return func(b *testing.B, e engine, p podman) {
			b.Setenv("PATH", filepath.Dir(testenv.Tool(b, "criu"))+":"+os.Getenv("PATH"))
			size := mebibytes * mebibyte
			comparedWith("podman container checkpoint").compare(b, e.snapshottingMemory(size), p.checkpointing(size))
		}
	}
	run("Checkpoint", checkpoint(sized(64, 1)))
	run("Checkpoint-tenfold", checkpoint(sized(640, 2)))
}
