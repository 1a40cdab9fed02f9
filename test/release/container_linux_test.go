//go:build sandbox_release

package release

import (
	"crypto/rand"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/containerd/containerd/v2/contrib/seccomp"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// container returns a command that runs args in a container with containerd's defaults and opts. The container has
// Debian for its root, the programs of bin in /opt, and a volume for their state.
func container(t *testing.T, bin string, user uint32, opts []oci.SpecOpts, args ...string) *exec.Cmd {
	bundle, volume, id := shell{T: t, dir: testenv.TempDir(t)}, testenv.TempDir(t), "trial-"+rand.Text()
	require.NoError(t, os.Chown(volume, int(user), int(user)))
	ctx := namespaces.WithNamespace(t.Context(), "trial")
	spec, err := oci.GenerateSpec(ctx, nil, &containers.Container{ID: id}, slices.Concat([]oci.SpecOpts{
		oci.WithRootFSPath(testenv.Image(t, "base")), oci.WithRootFSReadonly(), oci.WithCgroup(""),
		oci.WithProcessArgs(args...),
		oci.WithEnv([]string{"PATH=/opt:/usr/sbin:/usr/bin", "SANDBOX_STATE_DIR=/srv"}), seccomp.WithDefaultProfile(),
		oci.WithMounts([]specs.Mount{
			{Type: "bind", Source: bin, Destination: "/opt", Options: []string{"bind", "ro"}},
			{Type: "bind", Source: volume, Destination: "/srv", Options: []string{"bind"}},
			{
				Type:        "cgroup",
				Source:      "cgroup",
				Destination: "/sys/fs/cgroup",
				Options:     []string{"ro", "nosuid", "noexec", "nodev"},
			},
		}),
	}, opts)...)
	require.NoError(t, err)
	spec.Process.User = specs.User{UID: user, GID: user}
	spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: specs.CgroupNamespace})
	config, err := json.Marshal(spec)
	require.NoError(t, err)
	bundle.write("config.json", string(config))
	return bundle.command(testenv.Tool(t, "runc"), "--root", filepath.Join(bundle.dir, "state"), "run", id)
}

// inContainers checks each row of the table of containers in docs/deploying.md.
func inContainers(t *testing.T, bin string) {
	unprivileged := []oci.SpecOpts{
		oci.WithCapabilities(nil), oci.WithSeccompUnconfined, oci.WithMaskedPaths(nil), oci.WithReadonlyPaths(nil),
	}
	assert.Equal(t, firstProgramOutput, output(t, container(t, bin, ordinaryUser, unprivileged, "app")))

	privileged := []oci.SpecOpts{oci.WithPrivileged, oci.WithAllDevicesAllowed}
	limited := []string{"sandbox", "run", "--memory=128MiB", "--pids=64", "--cpus=1", "echo", "limited"}
	assert.Equal(t, "limited", output(t, container(t, bin, 0, privileged, limited...)))

	for _, user := range []uint32{0, ordinaryUser} {
		printed, err := container(t, bin, user, nil, "app").CombinedOutput()
		assert.Error(t, err)
		assert.Regexp(t, `not gvisor: .*in a container`, string(printed), "the defaults are too little, and it says so")
	}
}
