//go:build linux

package netcap

import (
	"net/netip"
	"sync"

	"github.com/sandbox/sandbox/internal/proto/stub"
)

// maxNames bounds the names that a nameTable remembers.
const maxNames = 1 << 14

// A nameTable gives each name a made-up address, and once it holds maxNames it reuses the oldest address.
// The zero value is ready for use.
type nameTable struct {
	// mu guards all the fields below.
	mu        sync.Mutex
	addresses map[string]netip.Addr
	names     map[netip.Addr]string
	last      netip.Addr // the address that was given out last
}

// address returns the address of name, and assigns one if need be.
func (table *nameTable) address(name string) netip.Addr {
	table.mu.Lock()
	defer table.mu.Unlock()
	if addr, known := table.addresses[name]; known {
		return addr
	}
	if table.names == nil {
		table.addresses = map[string]netip.Addr{}
		table.names = map[netip.Addr]string{}
		table.last = stub.FakeAddresses.Addr()
	}
	addr := table.last.Next()
	if _, inUse := table.names[addr]; !inUse && len(table.names) == maxNames {
		addr = stub.FakeAddresses.Addr().Next() // start again from the first address
	}
	delete(table.addresses, table.names[addr])
	table.addresses[name] = addr
	table.names[addr] = name
	table.last = addr
	return addr
}

// name returns the name that addr was assigned to. For any other address it returns the address as text, for the
// host to refuse and report.
func (table *nameTable) name(addr netip.Addr) string {
	table.mu.Lock()
	defer table.mu.Unlock()
	if name, known := table.names[addr]; known {
		return name
	}
	return addr.String()
}
