//go:build linux

package vmboot

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/stub"
)

// delegateCgroup lets a container engine make cgroups below the workload's, whose limits then cover its containers. It
// returns a cgroup for commands, since one that shares out its controllers can hold no process itself.
func delegateCgroup() (*os.File, error) {
	const commands = stub.CgroupDir + "/commands"
	if err := unix.Mount("", stub.CgroupDir, "", unix.MS_BIND|unix.MS_REMOUNT|restricted, ""); err != nil {
		return nil, fmt.Errorf("make %s writable: %w", stub.CgroupDir, err)
	}
	controllers, err := os.ReadFile(stub.CgroupDir + "/cgroup.controllers")
	if err != nil {
		return nil, err
	}
	for controller := range strings.FieldsSeq(string(controllers)) {
		if err := os.WriteFile(stub.CgroupDir+"/cgroup.subtree_control", []byte("+"+controller), 0); err != nil {
			return nil, err
		}
	}
	if err := os.Mkdir(commands, 0o755); err != nil {
		return nil, err
	}
	return os.Open(commands)
}

// showAgent binds the agent's program, which is in the initramfs, at [stub.Agent].
func (l *layers) showAgent() error {
	target, err := unix.Open(stub.Agent, unix.O_CREAT|unix.O_RDONLY|unix.O_CLOEXEC, 0o755)
	if err != nil {
		return err
	}
	defer unix.Close(target)
	if err := l.inInitramfs(func() error { return bindOnto("/init", target) }); err != nil {
		return fmt.Errorf("show the agent at %s: %w", stub.Agent, err)
	}
	return nil
}
