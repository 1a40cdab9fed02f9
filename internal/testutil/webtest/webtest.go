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
}

// Start runs a server for the given host names until the test ends.
func Start(t testing.TB, handler http.Handler, names ...string) *Server {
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

	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2 = true
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.TLS = &tls.Config{
		NextProtos:   []string{"h2", "http/1.1"},
		Certificates: []tls.Certificate{{Certificate: [][]byte{leaf.Raw}, PrivateKey: key}},
	}
	server.StartTLS()
	t.Cleanup(server.Close)
	s := &Server{Address: server.Listener.Addr().String(), names: names, roots: x509.NewCertPool()}
	s.Authority = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Raw})
	s.roots.AddCert(root)
	return s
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
