package pod

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/sandbox/sandbox/internal/netcap"
)

const (
	// timeToAnswer is many round trips within a cluster.
	timeToAnswer = 300 * time.Millisecond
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
	for deadline := time.Now().Add(timeToEnforce); answers(address); time.Sleep(timeToAnswer) {
		if time.Now().After(deadline) {
			return fmt.Errorf("%s: it can connect to %s", NotEnforced, address)
		}
	}
	return netcap.ShutInterfaces()
}

func answers(address netip.AddrPort) bool {
	conn, err := net.DialTimeout("tcp", address.String(), timeToAnswer) //nolint:noctx // nothing would cancel it
	if err == nil {
		conn.Close()
	}
	return err == nil
}
