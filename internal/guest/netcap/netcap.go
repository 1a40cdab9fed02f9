//go:build linux

// Package netcap turns a guest's outbound packets into requests to the host for connections by name. The guest's
// default route leads to a virtual interface, behind which this package runs a TCP/IP stack and a name server.
//
// The package runs in the agent, so the host never parses a packet, and a guest pays for its own buffers. It enforces
// nothing: every name gets a made-up address, with no look-up, and the host decides when a program connects, or asks
// for other records.
package netcap

import (
	"context"
	"errors"
	"fmt"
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
	// nic is the id of the stack's only interface.
	nic     = 1
	mtu     = 65520
	dnsPort = 53
	// maxPending bounds the connections that wait for the host's decision.
	maxPending = 1024
	// bufferBytes is the size of each connection's send buffer, and of its receive buffer.
	bufferBytes = 512 << 10
)

var (
	nameServer   = netip.MustParseAddr(stub.NameServer)
	guestAddress = nameServer.Next()
)

// A Capture passes a guest's connections to the host. It remembers the addresses of names across Stop and Start.
type Capture struct {
	open     func() (*os.File, error)
	host     wire.Host
	resolver resolver

	// mu guards device and stack.
	mu     sync.Mutex
	device *os.File // nil while the capture is stopped
	stack  *stack.Stack
}

// New returns a stopped capture. It gets its device from open, which calls [OpenDevice] in this process or in another.
func New(open func() (*os.File, error), host wire.Host) *Capture {
	return &Capture{open: open, host: host, resolver: resolver{lookUp: host.LookUp}}
}

// Start gives the guest a default route that leads to the capture. It does nothing if the capture is running.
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
	if err := c.serveLocked(device); err != nil {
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

// serveLocked starts a network stack and the name server on device. The caller holds c.mu.
func (c *Capture) serveLocked(device *os.File) error {
	link, err := newLink(device)
	if err != nil {
		return err
	}
	s := stack.New(stack.Options{
		NetworkProtocols:   []stack.NetworkProtocolFactory{ipv4.NewProtocol},
		TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol, udp.NewProtocol},
	})
	server := tcpip.AddrFrom4(nameServer.As4())
	if failure := configureStack(s, link, server); failure != nil {
		return errors.New(failure.String())
	}

	// Any other UDP packet finds no socket, and is refused at once.
	queries, err := gonet.DialUDP(s, &tcpip.FullAddress{NIC: nic, Addr: server, Port: dnsPort}, nil, ipv4.ProtocolNumber)
	if err != nil {
		return err
	}
	c.stack = s
	forwarder := tcp.NewForwarder(s, bufferBytes, maxPending, c.forward)
	s.SetTransportProtocolHandler(tcp.ProtocolNumber, forwarder.HandlePacket)
	go c.resolver.serveDatagrams(queries)
	go link.receive()
	return nil
}

// configureStack gives s one interface, which has the address own, and which accepts packets for any address and
// answers from any address.
func configureStack(s *stack.Stack, link *link, own tcpip.Address) tcpip.Error {
	if failure := s.CreateNIC(nic, link); failure != nil {
		return failure
	}
	if failure := s.SetPromiscuousMode(nic, true); failure != nil {
		return failure
	}
	if failure := s.SetSpoofing(nic, true); failure != nil {
		return failure
	}
	address := tcpip.ProtocolAddress{Protocol: ipv4.ProtocolNumber, AddressWithPrefix: own.WithPrefix()}
	if failure := s.AddProtocolAddress(nic, address, stack.AddressProperties{}); failure != nil {
		return failure
	}
	sendBuffer := tcpip.TCPSendBufferSizeRangeOption{Min: mtu, Default: bufferBytes, Max: bufferBytes}
	if failure := s.SetTransportProtocolOption(tcp.ProtocolNumber, &sendBuffer); failure != nil {
		return failure
	}
	receiveBuffer := tcpip.TCPReceiveBufferSizeRangeOption{Min: mtu, Default: bufferBytes, Max: bufferBytes}
	if failure := s.SetTransportProtocolOption(tcp.ProtocolNumber, &receiveBuffer); failure != nil {
		return failure
	}
	s.SetRouteTable([]tcpip.Route{{Destination: header.IPv4EmptySubnet, NIC: nic}})
	return nil
}

// forward relays one TCP connection. It completes the guest's handshake only once the host has accepted, so that the
// guest sees the host's refusal as a refused connection.
func (c *Capture) forward(r *tcp.ForwarderRequest) {
	id := r.ID()
	address := netip.AddrFrom4(id.LocalAddress.As4())
	if address == nameServer && id.LocalPort == dnsPort {
		if conn := accept(r); conn != nil {
			c.resolver.serveStream(conn)
		}
		return
	}
	remote, err := c.host.Connect(context.Background(), c.resolver.names.name(address), int(id.LocalPort))
	if err != nil {
		r.Complete(withReset)
		return
	}
	conn := accept(r)
	if conn == nil {
		remote.Close()
		return
	}
	relay.Join(conn, remote)
}

// withReset is the argument of [tcp.ForwarderRequest.Complete] that refuses a connection.
const withReset = true

// accept completes the guest's handshake. It returns nil if the guest has given up.
func accept(r *tcp.ForwarderRequest) *gonet.TCPConn {
	var queue waiter.Queue
	endpoint, failure := r.CreateEndpoint(&queue)
	if failure != nil {
		r.Complete(withReset)
		return nil
	}
	r.Complete(!withReset)
	return gonet.NewTCPConn(&queue, endpoint)
}
