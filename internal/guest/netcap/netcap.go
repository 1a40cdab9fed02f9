//go:build linux

// Package netcap turns a guest's packets into requests for connections by name.
//
// It runs in the agent, so the host never parses a packet, and a guest pays for
// its own buffers. It enforces nothing: every name gets a made-up address, with
// no look-up, and the host decides when a program connects to it.
package netcap

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"sync"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/sys/relay"
)

const (
	nic         = 1
	mtu         = 65520
	maxPending  = 1024
	bufferBytes = 512 << 10
)

var (
	madeUp       = stub.MadeUp
	nameServer   = netip.MustParseAddr(stub.NameServer)
	guestAddress = nameServer.Next()
)

// A Capture remembers the names that it has given addresses to, from one start to the next.
type Capture struct {
	open    func() (*os.File, error)
	connect wire.Connector
	names   directory

	mu     sync.Mutex
	device *os.File // nil while it is stopped
	stack  *stack.Stack
}

// New returns a capture that is stopped. It gets its device from open, which is [OpenTUN] in this process or another.
func New(open func() (*os.File, error), connect wire.Connector) *Capture {
	return &Capture{open: open, connect: connect}
}

// Start gives the guest a default route that leads here, unless it has one.
func (c *Capture) Start() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.device != nil {
		return nil
	}
	device, err := c.open()
	if err != nil {
		return fmt.Errorf("create the guest's network interface: %w", err)
	}
	if err := c.serve(device); err != nil {
		device.Close()
		return err
	}
	c.device = device
	return nil
}

// Stop resets the guest's connections, and removes its interface.
func (c *Capture) Stop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.device != nil {
		c.stack.Close()
		c.stack.Wait()
		c.device.Close()
		c.device = nil
	}
}

func (c *Capture) serve(device io.ReadWriter) error {
	s := stack.New(stack.Options{
		NetworkProtocols:   []stack.NetworkProtocolFactory{ipv4.NewProtocol},
		TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol, udp.NewProtocol},
	})
	link, server := newLink(device), tcpip.AddrFrom4(nameServer.As4())
	for _, failure := range []tcpip.Error{
		s.CreateNIC(nic, link), s.SetPromiscuousMode(nic, true), s.SetSpoofing(nic, true),
		s.AddProtocolAddress(nic, tcpip.ProtocolAddress{Protocol: ipv4.ProtocolNumber, AddressWithPrefix: server.WithPrefix()}, stack.AddressProperties{}),
		s.SetTransportProtocolOption(tcp.ProtocolNumber, &tcpip.TCPSendBufferSizeRangeOption{Min: mtu, Default: bufferBytes, Max: bufferBytes}),
		s.SetTransportProtocolOption(tcp.ProtocolNumber, &tcpip.TCPReceiveBufferSizeRangeOption{Min: mtu, Default: bufferBytes, Max: bufferBytes}),
	} {
		if failure != nil {
			return errors.New(failure.String())
		}
	}
	s.SetRouteTable([]tcpip.Route{{Destination: header.IPv4EmptySubnet, NIC: nic}})

	// Any other UDP finds no socket, and is refused at once.
	queries, err := gonet.DialUDP(s, &tcpip.FullAddress{NIC: nic, Addr: server, Port: 53}, nil, ipv4.ProtocolNumber)
	if err != nil {
		return err
	}
	c.stack = s
	forwarder := tcp.NewForwarder(s, bufferBytes, maxPending, func(r *tcp.ForwarderRequest) { forward(r, &c.names, c.connect) })
	s.SetTransportProtocolHandler(tcp.ProtocolNumber, forwarder.HandlePacket)
	go c.names.serve(queries)
	go link.receive()
	return nil
}

// forward completes the guest's handshake only once the host has accepted.
func forward(r *tcp.ForwarderRequest, names *directory, connect wire.Connector) {
	id := r.ID()
	remote, err := connect(context.Background(), names.name(netip.AddrFrom4(id.LocalAddress.As4())), int(id.LocalPort))
	if err != nil {
		r.Complete(true)
		return
	}
	var queue waiter.Queue
	endpoint, failure := r.CreateEndpoint(&queue)
	if r.Complete(failure != nil); failure != nil {
		remote.Close()
		return
	}
	relay.Join(gonet.NewTCPConn(&queue, endpoint), remote)
}
