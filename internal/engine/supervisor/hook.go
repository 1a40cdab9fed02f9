//go:build linux

package supervisor

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/stub"
)

// HookVariable is the environment variable that CRIU sets when it runs the agent's binary at a step of a restore.
const HookVariable = "CRTOOLS_SCRIPT_ACTION"

// Hook is CRIU's action script. It gives the network namespace of a guest that is being restored its sysctls, and
// the addresses that the guest's sockets are bound to.
func Hook() error {
	if os.Getenv(HookVariable) != "setup-namespaces" {
		return nil
	}
	process := "/proc/" + os.Getenv("CRTOOLS_INIT_PID")
	namespace, err := os.Open(process + "/ns/net")
	if err != nil {
		return err
	}
	defer namespace.Close()
	var firstID int
	idMap, err := os.ReadFile(process + "/gid_map")
	if err != nil {
		return err
	}
	if _, err := fmt.Sscan(string(idMap), new(int), &firstID); err != nil {
		return err
	}
	sysctls := stub.Sysctls(IDs)
	sysctls[stub.PingGroups] = fmt.Sprint(firstID, " ", firstID+IDs-1) // this process has the host's ids
	return onDisposableThread(func() error {
		if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		if err := stub.RaiseLoopback(); err != nil {
			return err
		}
		if err := stub.SetSysctls(sysctls); err != nil {
			return err
		}
		return stub.HoldAddresses()
	})
}
