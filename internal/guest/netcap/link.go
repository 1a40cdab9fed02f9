//go:build linux

package netcap

import (
	"io"
	"math"
	"sync"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/channel"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
)

// A link connects the network stack to the device. It writes straight to the device, since the queue of a
// [channel.Endpoint] would drop packets.
type link struct {
	*channel.Endpoint
	device io.ReadWriter

	// mu guards packet, which is a buffer that each write reuses.
	mu     sync.Mutex
	packet []byte
}

func newLink(device io.ReadWriter) *link {
	l := &link{Endpoint: channel.New(0, mtu, ""), device: device}
	l.LinkEPCapabilities = stack.CapabilityRXChecksumOffload // there is no wire to damage packets
	return l
}

// WritePackets sends packets from the stack to the guest.
func (l *link) WritePackets(packets stack.PacketBufferList) (int, tcpip.Error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, packet := range packets.AsSlice() {
		l.packet = l.packet[:0]
		for _, part := range packet.AsSlices() {
			l.packet = append(l.packet, part...)
		}
		if _, err := l.device.Write(l.packet); err != nil {
			return i, &tcpip.ErrNoBufferSpace{}
		}
	}
	return packets.Len(), nil
}

// receive passes the guest's IPv4 packets to the stack, until the device is closed.
func (l *link) receive() {
	data := make([]byte, math.MaxUint16) // a veth passes on segments that are larger than its MTU
	for {
		n, err := l.device.Read(data)
		if err != nil {
			return
		}
		if header.IPVersion(data[:n]) == header.IPv4Version {
			packet := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(data[:n])})
			l.InjectInbound(header.IPv4ProtocolNumber, packet)
			packet.DecRef()
		}
	}
}
