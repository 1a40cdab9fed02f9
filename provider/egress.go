package provider

import (
	"context"
	"net"
)

// Networker is implemented by the instances of an engine that declares [Egress].
type Networker interface {
	// OpenEgress sends the guest's outbound connections to gateway, and makes later commands trust the gateway's
	// certificate authority. OpenEgress is called at most once.
	OpenEgress(ctx context.Context, gateway Gateway) error
}

// RefusalReporter may be implemented by a [Networker].
type RefusalReporter interface {
	// ReportRefusals calls report with the destination of each connection that the guest tries before OpenEgress. The
	// connections still fail. It is called at most once, and before OpenEgress.
	ReportRefusals(ctx context.Context, report func(Destination)) error
}

// A Gateway is a guest's only way out.
type Gateway struct {
	// Authority is the certificate of the gateway's certificate authority, in PEM.
	Authority []byte
	// Sandbox is the sandbox's id, with which the agent marks the files that it adds Authority to.
	Sandbox string
	// Serve carries one connection until it ends. Serve calls accept to get the guest's side of the connection. If Serve
	// returns without calling accept, the engine refuses the connection.
	Serve func(ctx context.Context, to Destination, accept func() (net.Conn, error)) error
	// LookupSRV and LookupTXT, if set, answer a guest's DNS queries of those types.
	LookupSRV func(ctx context.Context, name string) ([]*net.SRV, error)
	LookupTXT func(ctx context.Context, name string) ([]string, error)
}

// A Destination is where a guest says that it wants to connect.
type Destination struct {
	Host string
	Port int
	// AddTLS asks the gateway to turn the guest's HTTP into HTTPS.
	AddTLS bool
}
