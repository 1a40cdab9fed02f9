//go:build linux

package netcap

import (
	"math"
	"os"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/channel"
	"gvisor.dev/gvisor/pkg/tcpip/stack"

	"github.com/sandbox/sandbox/internal/guest/rawio"
)

// A link connects the network stack to the device. It writes straight to the device, since the queue of a
// [channel.Endpoint] would drop packets.
type link struct {
	*channel.Endpoint
	device *rawio.File
	// prefix is what the device needs before each packet. What it puts before the guest's is as long.
	prefix []byte
}

func newLink(device *os.File) (*link, error) {
	raw, err := rawio.New(device)
	if err != nil {
		return nil, err
	}
	l := &link{Endpoint: channel.New(0, mtu, ""), device: raw}
	if isVeth(device) {
		l.prefix = ethernetHeader
	}
	l.LinkEPCapabilities = stack.CapabilityRXChecksumOffload // there is no wire to damage packets
	return l, nil
}

// WritePackets sends packets from the stack to the guest.
func (l *link) WritePackets(packets stack.PacketBufferList) (int, tcpip.Error) {
	for i, packet := range packets.AsSlice() {
		if err := l.device.WriteParts(append([][]byte{l.prefix}, packet.AsSlices()...)); err != nil {
			return i, &tcpip.ErrNoBufferSpace{}
		}
	}
	return packets.Len(), nil
}

// receive passes the guest's IPv4 packets to the stack, until the device is closed.
func (l *link) receive() {
	data := make([]byte, len(l.prefix)+math.MaxUint16) // a veth passes on segments that are larger than its MTU
	for {
		n, err := l.device.Read(data)
		if err != nil {
			return
		}
		received := data[min(len(l.prefix), n):n]
		if header.IPVersion(received) == header.IPv4Version {
			packet := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(received)})
			l.InjectInbound(header.IPv4ProtocolNumber, packet)
			packet.DecRef()
		}
	}
}
