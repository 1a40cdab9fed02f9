//go:build linux

package netcap

import (
	"net"
	"net/netip"
	"strings"
	"sync"

	"golang.org/x/net/dns/dnsmessage"
)

const (
	// maxNames bounds the names that a nameTable remembers.
	maxNames = 1 << 14
	// ttl is the lifetime of an answer, in seconds.
	ttl = 60
	// maxQuerySize is the most bytes of a query that are read.
	maxQuerySize = 1500
)

// A nameTable is the guest's name server. It gives each name a made-up address, and once it holds maxNames it reuses
// the oldest address. The zero value is ready for use.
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
		table.last = guestAddress
	}
	addr := table.last.Next()
	if _, inUse := table.names[addr]; !inUse && len(table.names) == maxNames {
		addr = guestAddress.Next() // start again from the first address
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

// serve answers DNS queries on conn until that is closed.
func (table *nameTable) serve(conn net.PacketConn) {
	query := make([]byte, maxQuerySize)
	for {
		n, from, err := conn.ReadFrom(query)
		if err != nil {
			return
		}
		if answer, err := table.answer(query[:n]); err == nil {
			_, _ = conn.WriteTo(answer, from) // the client will ask again
		}
	}
}

// answer returns the reply to a DNS query. Every name has an A record, and no other record.
func (table *nameTable) answer(query []byte) ([]byte, error) {
	var parser dnsmessage.Parser
	asked, err := parser.Start(query)
	if err != nil {
		return nil, err
	}
	question, err := parser.Question()
	if err != nil {
		return nil, err
	}
	reply := dnsmessage.Message{
		Header: dnsmessage.Header{
			ID: asked.ID, Response: true, RecursionDesired: asked.RecursionDesired, RecursionAvailable: true,
		},
		Questions: []dnsmessage.Question{question},
	}
	if question.Type == dnsmessage.TypeA {
		addr := table.address(strings.ToLower(strings.TrimSuffix(question.Name.String(), ".")))
		reply.Answers = []dnsmessage.Resource{{
			Header: dnsmessage.ResourceHeader{Name: question.Name, Class: dnsmessage.ClassINET, TTL: ttl},
			Body:   &dnsmessage.AResource{A: addr.As4()},
		}}
	}
	return reply.Pack()
}
