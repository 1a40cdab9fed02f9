package providertest

import (
	"net"
	"strconv"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
)

var boundaryCases = []testCase{
	newCase("HostFilesAreOutOfReach", noHostFiles),
	newCase("ThereIsNoNetwork", noNetwork, provider.Ports),
	newCase("RootAdministersNothing", noAdministration, provider.Subprocesses),
	newCase("SetuidWorksOnlyOnRequest", newPrivileges, provider.NewPrivileges, provider.Users, provider.OCIImages),
	newCase("InitSurvivesSignals", protectedInit, provider.ProtectedInit),
}

// noHostFiles checks that no path in the guest leads to a host file.
func noHostFiles(e *env) {
	_, canary := e.hostDir()
	b := e.createDefault()
	for _, path := range []string{canary, "/../.." + canary, "/proc/1/root" + canary} {
		b.stderrOfFailure(guest("cat", path))
		_, err := b.files.ReadFile(e.ctx, path)
		assert.Error(e, err)
	}
}

// noNetwork checks that a guest without egress has only its own loopback interface.
func noNetwork(e *env) {
	mock, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(e, err)
	defer mock.Close()
	b := e.createDefault()
	assert.Contains(e, b.stderrOfFailure(guest("dial", mock.Addr().String())), "refused")
	assert.Equal(e, "lo", b.output(guest("interfaces")))
}

// noAdministration checks that the guest's root user has no administrative capability, and inherits no descriptor.
func noAdministration(e *env) {
	b := e.createDefault()
	bounding, err := strconv.ParseUint(strings.Fields(b.output(shell("grep CapBnd /proc/self/status")))[1], 16, 64)
	require.NoError(e, err)
	for name, bit := range map[string]int{
		"NET_ADMIN": 12, "NET_RAW": 13, "SYS_MODULE": 16, "SYS_RAWIO": 17, "SYS_PTRACE": 19, "SYS_ADMIN": 21, "MKNOD": 27,
	} {
		assert.Zero(e, bounding&(1<<bit), "CAP_%s", name)
	}
	b.stderrOfFailure(shell("mount -t tmpfs none /tmp"))
	assert.Equal(e, "0\n1\n2\n3", b.output(sandbox.Cmd{Args: []string{"ls", "/proc/self/fd"}}),
		"no descriptor is inherited")
}

// newPrivileges checks that a setuid program gains its owner's id only with AllowNewPrivileges.
func newPrivileges(e *env) {
	program := e.createDefault().read("/bin/guest")
	image := e.imageWith(ocispec.ImageConfig{User: "app"}, layer{file("bin/guest", 0o4755, program)})
	assert.Equal(e, appID, e.create(sandbox.Spec{Image: image}).outputInt(guest("euid")))
	assert.Zero(e, e.create(sandbox.Spec{Image: image, AllowNewPrivileges: true}).outputInt(guest("euid")))
}

// protectedInit checks that no signal to process 1 ends the sandbox.
func protectedInit(e *env) {
	b := e.createDefault()
	b.run(shell("for s in $(seq 64); do kill -$s 1; done; kill -KILL -1"))
	assert.Equal(e, "ok", b.output(guest("echo", "ok")))
}
