//go:build linux

package systemd

import (
	"path"
	"strings"
)

// A location is what the path of a cgroup says about the units around it.
type location struct {
	// unit is the service or scope that has the cgroup, and path is that unit's own cgroup.
	unit, path string
	// userManager is the user's manager that unit belongs to, such as "user@1000.service", or "" for the system's.
	userManager string
	// systemUnit is the system's unit around the cgroup, which is userManager or unit. It is in systemSlice.
	systemUnit, systemSlice string
}

// locate reads the path of a cgroup. The result has no unit if the path is in none.
func locate(cgroupPath string) (where location) {
	at := "/"
	for name := range strings.SplitSeq(strings.Trim(cgroupPath, "/"), "/") {
		at = path.Join(at, name)
		switch path.Ext(name) {
		case ".slice":
			if where.systemUnit == "" {
				where.systemSlice = name
			}
			continue
		case ".service", ".scope":
		default:
			return where
		}
		if where.systemUnit == "" {
			where.systemUnit = name
			if strings.HasPrefix(name, "user@") {
				where.userManager = name
				continue
			}
		}
		where.unit, where.path = name, at
		return where // what lies below a unit is not its manager's
	}
	return where
}
