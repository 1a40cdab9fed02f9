//go:build linux

package systemd

import (
	"context"
	"fmt"
	"math"
	"os"
	"path"
	"strconv"
	"strings"
	"time"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
)

// callTimeout bounds one exchange with a manager.
const callTimeout = 30 * time.Second

// A manager is the service manager that this process's user may ask for scopes: the system's for root, and otherwise
// the user's own.
type manager struct {
	// runDir has its sockets, of which bus leads to D-Bus.
	runDir, bus string
	// cgroup is the path of the cgroup under which it puts units.
	cgroup string
	// ownsUnit says that this process's unit is one of its own.
	ownsUnit bool
	// placement is added to the properties of each scope.
	placement []systemd.Property
}

// managerFor returns the manager for a user's process at where.
func managerFor(uid int, where location) *manager {
	m := &manager{runDir: "/run", bus: "dbus/system_bus_socket", cgroup: "/", ownsUnit: where.userManager == ""}
	owner := where.systemUnit
	if uid != 0 {
		name := fmt.Sprintf("user@%d.service", uid)
		m = &manager{
			runDir: fmt.Sprint("/run/user/", uid), bus: "bus",
			cgroup: fmt.Sprintf("/user.slice/user-%d.slice/%s", uid, name), ownsUnit: where.userManager == name,
		}
		owner = where.unit
	} else if where.systemSlice != "" {
		m.placement = append(m.placement, systemd.PropSlice(where.systemSlice)) // so that the slice's limits hold
	}
	if m.ownsUnit {
		// Units stop in the reverse order, so at a shutdown the owner has its sandboxes until it has saved them.
		m.placement = append(m.placement, systemd.PropBefore(owner))
	}
	return m
}

// call connects to the manager for as long as work runs.
func (m *manager) call(ctx context.Context, work func(context.Context, *systemd.Conn) error) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	conn, err := systemd.NewConnection(func() (*dbus.Conn, error) { return m.dial(ctx) })
	if err != nil {
		return err
	}
	defer conn.Close()
	return work(ctx, conn)
}

// dial connects to D-Bus or, on a host without that, straight to the manager. It does not use the library's own
// search, which may start a bus.
func (m *manager) dial(ctx context.Context) (*dbus.Conn, error) {
	socket := path.Join(m.runDir, m.bus)
	_, noBus := os.Stat(socket)
	if noBus != nil {
		socket = path.Join(m.runDir, "systemd/private")
	}
	conn, err := dbus.Dial("unix:path="+socket, dbus.WithContext(ctx))
	if err != nil {
		return nil, err
	}
	err = conn.Auth([]dbus.Auth{dbus.AuthExternal(strconv.Itoa(os.Geteuid()))})
	if err == nil && noBus == nil {
		err = conn.Hello()
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// inspect checks that the manager answers, and reports whether it has delegated the unit at where.
func (m *manager) inspect(ctx context.Context, where location) (isDelegated bool, _ error) {
	err := m.call(ctx, func(ctx context.Context, conn *systemd.Conn) error {
		if !m.ownsUnit {
			_, err := conn.GetManagerPropertyContext(ctx, "Version")
			return err
		}
		kind := "Service"
		if strings.HasSuffix(where.unit, ".scope") {
			kind = "Scope"
		}
		property, err := conn.GetUnitTypePropertyContext(ctx, where.unit, kind, "Delegate")
		if err != nil {
			return err
		}
		return property.Value.Store(&isDelegated)
	})
	return isDelegated, err
}

// startScope puts the process pid in a new, delegated scope. The scope ends with its last process.
func (m *manager) startScope(ctx context.Context, name string, pid int) error {
	properties := append([]systemd.Property{
		systemd.PropDescription("sandbox"), systemd.PropPids(uint32(pid)),
		{Name: "Delegate", Value: dbus.MakeVariant(true)},
		{Name: "TasksMax", Value: dbus.MakeVariant(uint64(math.MaxUint64))}, // the sandbox has its own limit
		{Name: "CollectMode", Value: dbus.MakeVariant("inactive-or-failed")},
	}, m.placement...)
	return m.call(ctx, func(ctx context.Context, conn *systemd.Conn) error {
		done := make(chan string, 1)
		if _, err := conn.StartTransientUnitContext(ctx, name, "fail", properties, done); err != nil {
			return err
		}
		select {
		case result := <-done:
			if result != "done" {
				return fmt.Errorf("the job ended as %q; the journal says why", result)
			}
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}
