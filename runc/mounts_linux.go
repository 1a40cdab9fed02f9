package runc

import (
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// An externalMount is a mount at target in the guest, which shows the supervisor's path source.
type externalMount struct{ source, target string }

// readMounts lists the mounts of a process, which pid names in the supervisor's PID namespace.
func readMounts(s *container.Sandbox, pid string) ([]*mountinfo.Info, error) {
	file, err := os.Open(s.Supervisor.HostPath("/proc/" + pid + "/mountinfo"))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return mountinfo.GetMountsFromReader(file, nil)
}

// externalMounts returns the guest's mounts that come from the supervisor. It matches mounts by the files that they
// show, since the guest may have moved their targets.
func externalMounts(s *container.Sandbox, pid string) (found []externalMount, _ error) {
	inside, err := readMounts(s, pid)
	if err != nil {
		return nil, err
	}
	outside, err := readMounts(s, "1") // the supervisor's
	if err != nil {
		return nil, err
	}
	for _, m := range inside {
		if m.Root == "/"+supervisor.SocketCover {
			return nil, fmt.Errorf("memory cannot be saved while the host's socket at %q is hidden from the guest; "+
				"bind a directory that has none, or set Bind.Sockets", m.Mountpoint)
		}
		if m.FSType == "cgroup" || m.FSType == "cgroup2" {
			found = append(found, externalMount{supervisor.CgroupSource(m.Mountpoint), m.Mountpoint})
			continue
		}
		sources := sourcesOf(m, outside)
		// One directory may be bound twice, and only once writable.
		i := slices.IndexFunc(s.Launch.Config.Binds, func(b provider.Bind) bool { return b.Guest == m.Mountpoint })
		if slices.Contains(sources, supervisor.BindSource(i)) {
			sources = []string{supervisor.BindSource(i)}
		}
		if len(slices.Compact(sources)) == 1 {
			found = append(found, externalMount{sources[0], m.Mountpoint})
		}
	}
	return found, nil
}

// sourcesOf returns the supervisor's paths that show the same files as the guest's mount m. outside lists the
// supervisor's mounts.
func sourcesOf(m *mountinfo.Info, outside []*mountinfo.Info) (sources []string) {
	if m.Mountpoint == "/" {
		return nil
	}
	for _, other := range outside {
		if other.Major != m.Major || other.Minor != m.Minor {
			continue
		}
		at := other.Mountpoint
		isDevice := at == "/dev" || at == supervisor.Stage && m.Root == "/"+path.Base(supervisor.StagedTUN)
		switch {
		case isDevice:
			sources = append(sources, path.Join(at, m.Root))
		case other.Root == m.Root && isSupervisorSource(at):
			sources = append(sources, at)
		}
	}
	return sources
}

// isSupervisorSource reports whether the supervisor mounts something for the guest at the path at: the agent, a host
// directory, a bind or a layer.
func isSupervisorSource(at string) bool {
	kind := strings.TrimRight(at, "0123456789")
	return at == supervisor.Agent || tree.Within(supervisor.Rootfs, at) && at != supervisor.Rootfs ||
		kind+"0" == supervisor.BindSource(0) || kind+"0" == supervisor.MountSource(0)
}
