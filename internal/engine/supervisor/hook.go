//go:build linux

package supervisor

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/stub"
)

// HookVariable is set when CRIU runs the agent's binary at a stage of a restore.
const HookVariable = "CRTOOLS_SCRIPT_ACTION"

// Hook gives a guest that is being restored the addresses that its sockets need.
func Hook() error {
	if os.Getenv(HookVariable) != "setup-namespaces" {
		return nil
	}
	namespace, err := os.Open("/proc/" + os.Getenv("CRTOOLS_INIT_PID") + "/ns/net")
	if err != nil {
		return err
	}
	defer namespace.Close()
	return onSpareThread(func() error {
		if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		return errors.Join(stub.RaiseLoopback(), stub.HoldAddresses())
	})
}
