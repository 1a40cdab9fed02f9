//go:build linux

package supervisor

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/stub"
)

// HookVariable is the environment variable that CRIU sets when it runs the agent's binary at a step of a restore.
const HookVariable = "CRTOOLS_SCRIPT_ACTION"

// Hook is CRIU's action script. It gives the network namespace of a guest that is being restored the addresses that
// the guest's sockets are bound to.
func Hook() error {
	if os.Getenv(HookVariable) != "setup-namespaces" {
		return nil
	}
	namespace, err := os.Open("/proc/" + os.Getenv("CRTOOLS_INIT_PID") + "/ns/net")
	if err != nil {
		return err
	}
	defer namespace.Close()
	return onDisposableThread(func() error {
		if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		if err := stub.RaiseLoopback(); err != nil {
			return err
		}
		return stub.HoldAddresses()
	})
}
