package bench

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
)

// The two ends of a private network. The addresses are reserved for documentation.
const serverAddress, clientAddress = "192.0.2.1", "192.0.2.2"

// A namespace is a new network namespace, with a thread that is in it.
type namespace struct {
	b    *testing.B
	path string
	jobs chan func()
}

func newNamespace(b *testing.B) namespace {
	n := namespace{b: b, jobs: make(chan func())}
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with this goroutine
		for job := range n.jobs {
			job()
		}
	}()
	b.Cleanup(func() { close(n.jobs) })
	n.do(func() error {
		n.path = fmt.Sprintf("/proc/%d/task/%d/ns/net", os.Getpid(), unix.Gettid())
		return unix.Unshare(unix.CLONE_NEWNET)
	})
	return n
}

// do runs job in the namespace.
func (n namespace) do(job func() error) {
	done := make(chan error)
	n.jobs <- func() { done <- job() }
	require.NoError(n.b, <-done)
}

// ip runs commands of iproute2 in the namespace.
func (n namespace) ip(commands ...string) {
	cmd := exec.CommandContext(n.b.Context(), testenv.Tool(n.b, "ip"), "-batch", "-")
	cmd.Stdin, cmd.Stderr = strings.NewReader(strings.Join(commands, "\n")+"\n"), os.Stderr
	n.do(cmd.Run)
}

// networkTo returns a namespace from which mock is at port 443 of serverAddress, over a veth pair as a container engine
// would make it. Both ends are in new namespaces, so the host's own network is left alone.
func networkTo(b *testing.B, mock *webtest.Server) namespace {
	server, client := newNamespace(b), newNamespace(b)
	server.ip("link add eth0 type veth peer name eth0 netns "+client.path,
		"address add "+serverAddress+"/24 dev eth0", "link set eth0 up")
	client.ip("address add "+clientAddress+"/24 dev eth0", "link set eth0 up", "link set lo up")
	var listener net.Listener
	server.do(func() (err error) {
		listener, err = new(net.ListenConfig).Listen(b.Context(), "tcp", serverAddress+":443")
		return err
	})
	mock.AlsoServe(b, listener)
	return client
}

// networkedRunsc starts a bare runsc with its own network, in which cdnHost leads to mock. It has the host's programs
// and a writable root. The result runs a command there, and returns the output.
func (e engine) networkedRunsc(mock *webtest.Server) func(args ...string) string {
	b, root := e.b, testenv.TempDir(e.b)
	require.NoError(b, os.Mkdir(filepath.Join(root, "etc"), 0o755))
	require.NoError(b, os.WriteFile(filepath.Join(root, "etc", "hosts"), []byte(serverAddress+" "+cdnHost+"\n"), 0o644))
	require.NoError(b, os.WriteFile(filepath.Join(root, authorityFile), mock.Authority, 0o644))
	for _, dir := range []string{"bin", "lib", "lib64"} {
		require.NoError(b, os.Symlink("usr/"+dir, filepath.Join(root, dir)))
	}
	network := networkTo(b, mock)

	e.spec.Image = "dir:" + root
	bare := e.bareRuntime("sleep", "infinity")
	bare.args[slices.Index(bare.args, "--network=none")] = "--network=sandbox"
	bare.edit(func(spec *specs.Spec) {
		spec.Root.Readonly = false
		spec.Mounts = append(spec.Mounts,
			specs.Mount{Type: "bind", Source: "/usr", Destination: "/usr", Options: []string{"rbind", "ro"}})
		for i, kind := range spec.Linux.Namespaces {
			if kind.Type == specs.NetworkNamespace {
				spec.Linux.Namespaces[i].Path = network.path
			}
		}
	})
	id, _, remove := bare.detach("run")
	b.Cleanup(remove)
	return func(args ...string) string {
		output, err := bare.command(append([]string{"exec", id}, args...)...).Output()
		require.NoError(b, err, "%s", output)
		return string(output)
	}
}
