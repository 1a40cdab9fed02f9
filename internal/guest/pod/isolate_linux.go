package pod

import (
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
	// canaryTimeout bounds one attempt to connect to the canary. It is many round trips within a cluster.
	canaryTimeout = 300 * time.Millisecond
	// failuresNeeded is how many attempts in a row must fail, so that a lost packet does not pass for a policy.
	failuresNeeded = 3
	// enforcementTimeout allows for a network plugin that learns of a Pod only after the Pod has started.
	enforcementTimeout = 20 * time.Second
)

// isolate takes down all of the Pod's interfaces but loopback. A workload that took over the Pod's kernel could undo
// that, so isolate first checks that the cluster's own policy blocks a connection to the canary address.
func isolate(canary string) error {
	if canary == "" {
		canary = net.JoinHostPort(os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT"))
	}
	address, err := netip.ParseAddrPort(canary)
	if err != nil {
		return fmt.Errorf("there is no address to test the Pod's network with: %w", err)
	}
	if err := awaitBlocked(address); err != nil {
		return err
	}
	return netcap.ShutInterfaces()
}

// awaitBlocked returns nil once failuresNeeded connections to address in a row have been blocked.
func awaitBlocked(address netip.AddrPort) error {
	deadline := time.Now().Add(enforcementTimeout)
	for failures := 0; failures < failuresNeeded; {
		conn, err := net.DialTimeout("tcp", address.String(), canaryTimeout) //nolint:noctx // nothing would cancel it
		if isBlocked(err) {
			failures++
			continue
		}
		if err != nil {
			return fmt.Errorf("test the Pod's network: %w", err)
		}
		conn.Close()
		if time.Now().After(deadline) {
			return fmt.Errorf("%s: the Pod can connect to %s", podconfig.NotEnforced, address)
		}
		failures = 0
		time.Sleep(canaryTimeout)
	}
	return nil
}

// isBlocked reports whether err is one of the ways in which a policy can drop or reject a packet.
func isBlocked(err error) bool {
	rejections := []error{unix.ECONNREFUSED, unix.EHOSTUNREACH, unix.ENETUNREACH, unix.EPERM, unix.EACCES}
	return os.IsTimeout(err) || slices.ContainsFunc(rejections, func(errno error) bool { return errors.Is(err, errno) })
}
