// Package webtest runs mock HTTPS servers on loopback, each with its own certificate authority.
package webtest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/egress"
)

// A Server is a running mock, with a certificate for some host names.
type Server struct {
	// Address is the host and port on which the server listens.
	Address string
	// Authority is the certificate of the server's certificate authority, in PEM.
	Authority []byte
	names     []string
	roots     *x509.CertPool
	server    *httptest.Server
}

// A Certificate is a server's, from an authority of its own.
type Certificate struct {
	TLS   tls.Certificate
	Roots *x509.CertPool
	// PEM, KeyPEM and Authority are for programs that read files.
	PEM, KeyPEM, Authority []byte
}

// NewCertificate makes one for the given host names.
func NewCertificate(t testing.TB, names ...string) Certificate {
	template := x509.Certificate{
		Subject:               pkix.Name{CommonName: "mock authority"},
		NotBefore:             time.Now().Add(-time.Hour),
		NotAfter:              time.Now().Add(24 * time.Hour),
		IsCA:                  true,
		BasicConstraintsValid: true,
		KeyUsage:              x509.KeyUsageCertSign,
	}
	root, rootKey := issue(t, &template, nil, nil)
	template.Subject.CommonName = names[0]
	template.DNSNames = names
	template.IsCA = false
	template.KeyUsage = x509.KeyUsageDigitalSignature
	template.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	leaf, key := issue(t, &template, root, rootKey)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	encode := func(kind string, der []byte) []byte { return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}) }
	c := Certificate{
		TLS: tls.Certificate{Certificate: [][]byte{leaf.Raw}, PrivateKey: key}, Roots: x509.NewCertPool(),
		PEM: encode("CERTIFICATE", leaf.Raw), KeyPEM: encode("PRIVATE KEY", keyDER),
		Authority: encode("CERTIFICATE", root.Raw),
	}
	c.Roots.AddCert(root)
	return c
}

// Start runs a server for the given host names until the test ends.
func Start(t testing.TB, handler http.Handler, names ...string) *Server {
	certificate := NewCertificate(t, names...)
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2 = true
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.TLS = &tls.Config{
		NextProtos:   []string{"h2", "http/1.1"},
		Certificates: []tls.Certificate{certificate.TLS},
	}
	server.StartTLS()
	t.Cleanup(server.Close)
	return &Server{server.Listener.Addr().String(), certificate.Authority, names, certificate.Roots, server}
}

// AlsoServe has the server answer on a further listener, until the test ends.
func (s *Server) AlsoServe(t testing.TB, listener net.Listener) {
	further := &http.Server{Handler: s.server.Config.Handler, ErrorLog: s.server.Config.ErrorLog}
	go func() { _ = further.Serve(tls.NewListener(listener, s.server.TLS)) }() // it fails once it is closed
	t.Cleanup(func() { further.Close() })
}

// issue makes a key and a certificate for it. If issuer is nil, the certificate is self-signed.
func issue(
	t testing.TB, template, issuer *x509.Certificate, signer *ecdsa.PrivateKey,
) (*x509.Certificate, *ecdsa.PrivateKey) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	if issuer == nil {
		issuer = template
		signer = key
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer, &key.PublicKey, signer)
	require.NoError(t, err)
	certificate, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	return certificate, key
}

// Routes returns an egress route from each of the server's host names to the server.
func (s *Server) Routes() (routes []egress.Route) {
	for _, name := range s.names {
		routes = append(routes, egress.Route{Host: name, Address: s.Address, RootCAs: s.roots})
	}
	return routes
}
