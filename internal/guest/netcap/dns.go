//go:build linux

package netcap

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/sandbox/sandbox/internal/proto/wire"
)

const (
	// ttl is the lifetime of an answer, in seconds.
	ttl = 60
	// maxQuerySize is the most bytes of a query that are read, and maxDatagram the most of an answer over UDP.
	maxQuerySize, maxDatagram = 1500, 512
	// maxQueries bounds the queries over UDP that are answered at once.
	maxQueries = 64
	// queryTimeout bounds a look-up by the host, and a connection to the name server.
	queryTimeout = time.Minute
)

// A resolver is the guest's name server.
type resolver struct {
	names nameTable
	// lookUp asks the host for the records that cannot be made up.
	lookUp func(ctx context.Context, recordType, name string) (wire.Records, error)
}

// serveDatagrams answers queries on conn until that is closed.
func (r *resolver) serveDatagrams(conn net.PacketConn) {
	slots := make(chan struct{}, maxQueries)
	for {
		query := make([]byte, maxQuerySize)
		n, from, err := conn.ReadFrom(query)
		if err != nil {
			return
		}
		slots <- struct{}{}
		go func() {
			defer func() { <-slots }()
			if answer, err := r.answer(query[:n], maxDatagram); err == nil {
				_, _ = conn.WriteTo(answer, from) // the client will ask again
			}
		}()
	}
}

// serveStream answers queries over TCP, which a client turns to when an answer is too long for a datagram.
func (r *resolver) serveStream(conn net.Conn) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(queryTimeout)) // the stack's connections all have deadlines
	for {
		var size uint16
		if binary.Read(conn, binary.BigEndian, &size) != nil || size > maxQuerySize {
			return
		}
		query := make([]byte, size)
		if _, err := io.ReadFull(conn, query); err != nil {
			return
		}
		answer, err := r.answer(query, 1<<16-1)
		if err != nil {
			return
		}
		if _, err := conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(answer))), answer...)); err != nil {
			return
		}
	}
}

// answer returns the reply to a query, in at most maxSize bytes.
func (r *resolver) answer(query []byte, maxSize int) ([]byte, error) {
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
	var records []dnsmessage.ResourceBody
	records, reply.RCode = r.records(question.Type, strings.ToLower(strings.TrimSuffix(question.Name.String(), ".")))
	for _, record := range records {
		header := dnsmessage.ResourceHeader{Name: question.Name, Class: dnsmessage.ClassINET, TTL: ttl}
		reply.Answers = append(reply.Answers, dnsmessage.Resource{Header: header, Body: record})
	}
	packed, err := reply.Pack()
	if err != nil || len(packed) <= maxSize {
		return packed, err
	}
	reply.Answers = nil
	reply.Truncated = true
	return reply.Pack()
}

// records returns a name's records of one type. RFC 6761 fixes those of the names under "localhost" and "invalid".
func (r *resolver) records(kind dnsmessage.Type, name string) ([]dnsmessage.ResourceBody, dnsmessage.RCode) {
	topLevel := name[strings.LastIndexByte(name, '.')+1:]
	var record dnsmessage.ResourceBody
	switch {
	case topLevel == "invalid":
		return nil, dnsmessage.RCodeNameError
	case topLevel == "localhost" && kind == dnsmessage.TypeA:
		record = &dnsmessage.AResource{A: [4]byte{127, 0, 0, 1}}
	case topLevel == "localhost" && kind == dnsmessage.TypeAAAA:
		record = &dnsmessage.AAAAResource{AAAA: netip.IPv6Loopback().As16()}
	case topLevel == "localhost":
		return nil, dnsmessage.RCodeSuccess
	case kind == dnsmessage.TypeA:
		record = &dnsmessage.AResource{A: r.names.address(name).As4()}
	case kind == dnsmessage.TypeSRV:
		return r.askHost(wire.SRV, name)
	case kind == dnsmessage.TypeTXT:
		return r.askHost(wire.TXT, name)
	default:
		return nil, dnsmessage.RCodeSuccess
	}
	return []dnsmessage.ResourceBody{record}, dnsmessage.RCodeSuccess
}

// askHost returns the records that the host finds.
func (r *resolver) askHost(recordType, name string) (records []dnsmessage.ResourceBody, _ dnsmessage.RCode) {
	ctx, cancel := context.WithTimeout(context.Background(), queryTimeout)
	defer cancel()
	found, err := r.lookUp(ctx, recordType, name)
	if err != nil {
		return nil, dnsmessage.RCodeServerFailure
	}
	for _, service := range found.Services {
		target, err := dnsmessage.NewName(strings.TrimSuffix(service.Target, ".") + ".")
		if err != nil {
			return nil, dnsmessage.RCodeServerFailure
		}
		records = append(records, &dnsmessage.SRVResource{
			Priority: service.Priority, Weight: service.Weight, Port: service.Port, Target: target,
		})
	}
	for _, text := range found.Texts {
		records = append(records, &dnsmessage.TXTResource{TXT: splitText(text)})
	}
	return records, dnsmessage.RCodeSuccess
}

// splitText cuts a text into the strings of a TXT record, which has at least one.
func splitText(text string) (parts []string) {
	const longest = 255
	if text == "" {
		return []string{""}
	}
	for part := range slices.Chunk([]byte(text), longest) {
		parts = append(parts, string(part))
	}
	return parts
}
