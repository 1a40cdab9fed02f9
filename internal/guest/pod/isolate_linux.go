package pod

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest/netcap"
	"github.com/sandbox/sandbox/internal/proto/podconfig"
)

const (
	// timeToAnswer is many round trips within a cluster.
	timeToAnswer = 300 * time.Millisecond
	// failuresNeeded in a row keep a lost packet from passing for a policy.
	failuresNeeded = 3
	// timeToEnforce allows for a network plugin that learns of a Pod only after it has started.
	timeToEnforce = 20 * time.Second
)

// isolate leaves the Pod with loopback alone. That is done in the Pod's own kernel, if it
// has one, so the cluster's policy must be seen to stand behind it.
func isolate(canary string) error {
	canary = cmp.Or(canary, net.JoinHostPort(os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")))
	address, err := netip.ParseAddrPort(canary)
	if err != nil {
		return fmt.Errorf("there is no address to test the Pod's network with: %w", err)
	}
	for failures, deadline := 0, time.Now().Add(timeToEnforce); failures < failuresNeeded; {
		switch conn, err := net.DialTimeout("tcp", address.String(), timeToAnswer); { //nolint:noctx // nothing would cancel it
		case isBlocked(err):
			failures++
		case err != nil:
			return fmt.Errorf("test the Pod's network: %w", err)
		case time.Now().After(deadline):
			return fmt.Errorf("%s: it can connect to %s", podconfig.NotEnforced, address)
		default:
			conn.Close()
			failures = 0
			time.Sleep(timeToAnswer)
		}
	}
	return netcap.ShutInterfaces()
}

// isBlocked knows each way in which a policy can drop or reject a packet.
func isBlocked(err error) bool {
	ways := []error{unix.ECONNREFUSED, unix.EHOSTUNREACH, unix.ENETUNREACH, unix.EPERM, unix.EACCES}
	return os.IsTimeout(err) || slices.ContainsFunc(ways, func(way error) bool { return errors.Is(err, way) })
}
