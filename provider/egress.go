package provider

import (
	"context"
	"net"
)

// Networker is implemented by the instances of an engine that declares [Egress].
type Networker interface {
	// OpenEgress sends the guest's outbound connections to a gateway, and has
	// later commands trust its authority. It is called at most once.
	OpenEgress(ctx context.Context, gateway Gateway) error
}

// A Gateway is a guest's only way out.
type Gateway struct {
	// Authority is a certificate in PEM.
	Authority []byte
	// Serve carries one connection to its end. It calls accept for the guest's
	// side; if it returns without doing so, the connection is refused.
	Serve func(ctx context.Context, to Destination, accept func() (net.Conn, error)) error
}

// A Destination is where a guest says that it wants to connect.
type Destination struct {
	Host string
	Port int
	// AddTLS asks the gateway to turn the guest's HTTP into HTTPS.
	AddTLS bool
}
