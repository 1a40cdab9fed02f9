//go:build linux

package supervisor

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// A Jail is the files of a virtual machine's monitor, by the names that it
// finds them under. Its command stays in the foreground, and has no network.
type Jail struct {
	// Dir is under the [Stage], and is the command's working directory.
	Dir                string
	ReadOnly, Writable map[string]string
}

func (j *Jail) furnish() error {
	if err := os.MkdirAll(j.Dir, 0o755); err != nil {
		return err
	}
	for attributes, files := range map[uint64]map[string]string{unix.MOUNT_ATTR_RDONLY: j.ReadOnly, 0: j.Writable} {
		for _, name := range slices.Sorted(maps.Keys(files)) {
			if err := bind(files[name], filepath.Join(j.Dir, name), bindOptions{attributes: attributes | unix.MOUNT_ATTR_NOEXEC}); err != nil {
				return err
			}
		}
	}
	return nil
}

// HostPath is how the host reaches a path in the supervisor's namespace.
func (p *Process) HostPath(path string) string {
	return fmt.Sprintf("/proc/%d/root%s", p.cmd.Process.Pid, path)
}
