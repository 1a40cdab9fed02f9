package egress

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"
)

const (
	maxLeaves = 256
	day       = 24 * time.Hour

	// These are the types of the PEM blocks in a stored identity.
	keyBlock         = "EC PRIVATE KEY"
	certificateBlock = "CERTIFICATE"
	seedBlock        = "PLACEHOLDER SEED"
	versionBlock     = "IDENTITY VERSION"

	// identityVersion is stored in decimal. It also covers how placeholders are derived, since guests keep
	// placeholders in their memory.
	identityVersion = 1
)

// An Identity is what a guest knows a gateway by: a certificate authority, and
// the placeholders. A sandbox keeps one for life, and shares it with its forks.
type Identity struct {
	key  *ecdsa.PrivateKey
	root *x509.Certificate
	seed []byte

	mu     sync.Mutex // guards leaves
	leaves map[string]*tls.Certificate
}

// NewIdentity generates a random identity.
func NewIdentity() (*Identity, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "sandbox gateway " + rand.Text()[:8]},
		NotBefore: time.Now().Add(-day), NotAfter: time.Now().AddDate(20, 0, 0),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}
	root, err := issue(template, template, &key.PublicKey, key)
	if err != nil {
		return nil, err
	}
	return &Identity{key: key, root: root, seed: []byte(rand.Text())}, nil
}

// issue signs template and returns the parsed certificate.
func issue(
	template, issuer *x509.Certificate, subject *ecdsa.PublicKey, signer *ecdsa.PrivateKey,
) (*x509.Certificate, error) {
	der, err := x509.CreateCertificate(rand.Reader, template, issuer, subject, signer)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}

// Certificate returns the authority's certificate, in PEM, for the guest to trust.
func (id *Identity) Certificate() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: certificateBlock, Bytes: id.root.Raw})
}

// MarshalBinary encodes the identity. The result includes the authority's key, which must stay on the host.
func (id *Identity) MarshalBinary() ([]byte, error) {
	key, err := x509.MarshalECPrivateKey(id.key)
	data := append(id.Certificate(), pem.EncodeToMemory(&pem.Block{Type: keyBlock, Bytes: key})...)
	data = append(data, pem.EncodeToMemory(&pem.Block{Type: seedBlock, Bytes: id.seed})...)
	version := fmt.Append(nil, identityVersion)
	data = append(data, pem.EncodeToMemory(&pem.Block{Type: versionBlock, Bytes: version})...)
	return data, err
}

// UnmarshalBinary reads what MarshalBinary wrote. An identity from a later release gives [errors.ErrUnsupported].
func (id *Identity) UnmarshalBinary(data []byte) error {
	blocks := map[string][]byte{}
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		blocks[block.Type] = block.Bytes
	}
	if err := checkVersion(blocks); err != nil {
		return err
	}
	root, rootErr := x509.ParseCertificate(blocks[certificateBlock])
	key, keyErr := x509.ParseECPrivateKey(blocks[keyBlock])
	if rootErr != nil || keyErr != nil || len(blocks[seedBlock]) == 0 || !key.PublicKey.Equal(root.PublicKey) {
		return errNoIdentity
	}
	id.root, id.key, id.seed = root, key, blocks[seedBlock]
	return nil
}

var errNoIdentity = errors.New("not a gateway's identity")

// checkVersion refuses a later version, and any unknown block, which the next save would drop.
func checkVersion(blocks map[string][]byte) error {
	switch version, err := strconv.Atoi(cmp.Or(string(blocks[versionBlock]), "1")); {
	case err != nil || version < 1:
		return errNoIdentity
	case version > identityVersion:
		return fmt.Errorf("%w: the gateway's identity has version %d, and this release reads up to %d; upgrade",
			errors.ErrUnsupported, version, identityVersion)
	}
	for name := range blocks {
		if !slices.Contains([]string{versionBlock, keyBlock, certificateBlock, seedBlock}, name) {
			return fmt.Errorf("%w: the gateway's identity has a %.40q, which version %d lacks; upgrade",
				errors.ErrUnsupported, name, identityVersion)
		}
	}
	return nil
}

// leaf returns a server certificate for host, signed by the authority. Certificates are cached until their last day.
func (id *Identity) leaf(host string) (*tls.Certificate, error) {
	id.mu.Lock()
	defer id.mu.Unlock()
	if leaf := id.leaves[host]; leaf != nil && time.Until(leaf.Leaf.NotAfter) > day {
		return leaf, nil
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	certificate, err := issue(&x509.Certificate{
		Subject: pkix.Name{Organization: []string{"sandbox gateway"}}, DNSNames: []string{host},
		NotBefore: time.Now().Add(-day), NotAfter: time.Now().Add(30 * day), BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, id.root, &key.PublicKey, id.key)
	if err != nil {
		return nil, err
	}
	if id.leaves == nil || len(id.leaves) == maxLeaves {
		id.leaves = map[string]*tls.Certificate{}
	}
	id.leaves[host] = &tls.Certificate{Certificate: [][]byte{certificate.Raw}, PrivateKey: key, Leaf: certificate}
	return id.leaves[host], nil
}
