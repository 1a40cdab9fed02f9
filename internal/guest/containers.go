//go:build linux

package guest

import (
	"fmt"

	"github.com/sandbox/sandbox/internal/guest/nested"
)

// prepareForContainers sets the guest up for a container engine. It must run on the forking thread, before that is
// restricted. A guest that has a cgroup has mounted its hierarchy already.
func (f *forker) prepareForContainers() error {
	if err := nested.Prepare(); err != nil {
		return err
	}
	if f.cgroup != nil {
		return nil
	}
	var err error
	f.pids, err = nested.MountCgroups()
	return err
}

// limitProcesses sets the process limit, in a guest that needs a cgroup of version 1 for that. Zero changes nothing.
func (f *forker) limitProcesses(processes int) error {
	if f.pids == nil || processes == 0 {
		return nil
	}
	if err := f.pids.Limit(processes); err != nil {
		return fmt.Errorf("limit the processes: %w", err)
	}
	return nil
}
