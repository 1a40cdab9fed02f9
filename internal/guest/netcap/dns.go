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
	maxNames = 1 << 14
	ttl      = 60
)

// A directory hands out addresses, and reuses the oldest when it has given them all.
type directory struct {
	mu        sync.Mutex
	addresses map[string]netip.Addr
	names     map[netip.Addr]string
	last      netip.Addr
}

func (d *directory) address(name string) netip.Addr {
	d.mu.Lock()
	defer d.mu.Unlock()
	if addr, known := d.addresses[name]; known {
		return addr
	}
	if d.names == nil {
		d.addresses, d.names, d.last = map[string]netip.Addr{}, map[netip.Addr]string{}, guestAddress
	}
	d.last = d.last.Next()
	if _, reused := d.names[d.last]; !reused && len(d.names) == maxNames {
		d.last = guestAddress.Next()
	}
	delete(d.addresses, d.names[d.last])
	d.addresses[name], d.names[d.last] = d.last, name
	return d.last
}

// name gives an address that it did not hand out as text, for the host to refuse and report.
func (d *directory) name(addr netip.Addr) string {
	d.mu.Lock()
	defer d.mu.Unlock()
	if name, known := d.names[addr]; known {
		return name
	}
	return addr.String()
}

func (d *directory) serve(conn net.PacketConn) {
	for query := make([]byte, 1500); ; {
		n, from, err := conn.ReadFrom(query)
		if err != nil {
			return
		}
		if answer, err := d.answer(query[:n]); err == nil {
			_, _ = conn.WriteTo(answer, from) // the client will ask again
		}
	}
}

// answer has an address for every name, and no other kind of record.
func (d *directory) answer(query []byte) ([]byte, error) {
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
		Header:    dnsmessage.Header{ID: asked.ID, Response: true, RecursionDesired: asked.RecursionDesired, RecursionAvailable: true},
		Questions: []dnsmessage.Question{question},
	}
	if question.Type == dnsmessage.TypeA {
		addr := d.address(strings.ToLower(strings.TrimSuffix(question.Name.String(), ".")))
		reply.Answers = []dnsmessage.Resource{{
			Header: dnsmessage.ResourceHeader{Name: question.Name, Class: dnsmessage.ClassINET, TTL: ttl},
			Body:   &dnsmessage.AResource{A: addr.As4()},
		}}
	}
	return reply.Pack()
}
