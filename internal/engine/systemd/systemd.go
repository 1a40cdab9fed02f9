//go:build linux

// Package systemd gets each sandbox a cgroup by systemd's rules, under which a program may make cgroups only in one
// that has been delegated to it.
//
// If this process's unit is delegated, its sandboxes are in that unit. Otherwise the service manager is asked for a
// delegated scope for each sandbox, around the sandbox's supervisor. This process never leaves its own unit.
package systemd

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox/internal/engine/cgroup"
)

// Cgroups makes the cgroups of sandboxes. Those of the zero value have no controller.
type Cgroups struct {
	// Missing says why a controller cannot be used.
	Missing map[cgroup.Controller]error

	// parent holds the cgroups, unless scopes is set.
	parent cgroup.Parent
	scopes *manager
}

func within(parent cgroup.Parent) Cgroups { return Cgroups{Missing: parent.Missing, parent: parent} }

// FindCgroups returns where this process can make cgroups. path, if set, is the one that the user has chosen.
func FindCgroups(ctx context.Context, path string) Cgroups {
	own, err := cgroup.PathOf("self")
	where := locate(own)
	if _, notBooted := os.Stat("/run/systemd/system"); path != "" || err != nil || notBooted != nil || where.unit == "" {
		return within(cgroup.Find(path))
	}
	uid := os.Geteuid()
	// The system's manager gives a unit's cgroup to an ordinary user only if that is delegated.
	if uid != 0 && where.userManager == "" && cgroup.IsWritable(where.path) {
		return within(cgroup.Take(where.path))
	}
	// A service's sandboxes must neither leave its limits for a login's, nor end when that login does.
	if uid != 0 && !strings.HasPrefix(where.path, "/user.slice/") {
		return within(cgroup.Unusable(fmt.Errorf("the unit %s is not delegated", where.unit)))
	}
	m := managerFor(uid, where)
	isDelegated, err := m.inspect(ctx, where)
	switch {
	case err != nil:
		const format = "the unit %s is not delegated, and systemd cannot be asked for a scope: %w"
		return within(cgroup.Unusable(fmt.Errorf(format, where.unit, err)))
	case isDelegated:
		return within(cgroup.Take(where.path))
	}
	return Cgroups{Missing: cgroup.MissingBelow(m.cgroup), scopes: m}
}

// Create is [cgroup.Parent.Create]. If a scope is needed, it calls awaitPID for the supervisor's process id, and puts
// that process in the scope. The kernel would not let an ordinary user's supervisor reach the scope from outside.
func (c Cgroups) Create(ctx context.Context, id, workDir string, awaitPID func() (int, error)) (*cgroup.Group, error) {
	if c.scopes == nil {
		return c.parent.Create(id, workDir)
	}
	pid, err := awaitPID()
	if err != nil {
		return nil, err
	}
	name := "sandbox-" + id + ".scope"
	if err := c.scopes.startScope(ctx, name, pid); err != nil {
		return nil, fmt.Errorf("ask systemd for the scope %s: %w", name, err)
	}
	path, err := cgroup.PathOf(strconv.Itoa(pid))
	if err != nil {
		return nil, err
	}
	if locate(path).unit != name {
		return nil, fmt.Errorf("systemd has started %s, and left its process in %s", name, path)
	}
	parent := cgroup.Take(path)
	for controller, err := range parent.Missing {
		if c.Missing[controller] == nil {
			return nil, err
		}
	}
	return parent.Create(id, workDir)
}
