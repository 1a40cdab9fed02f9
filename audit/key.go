package audit

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"slices"
	"time"
)

const (
	signTimeout = 30 * time.Second
	minRSABits  = 2048
	maxRSABits  = 8192
)

// A key is a public key of a type that the format allows, with its encoding in PKIX.
type key struct {
	public crypto.PublicKey
	der    []byte
}

// newKey checks that public is a valid key of an allowed type and size.
func newKey(public crypto.PublicKey) (key, error) {
	switch public := public.(type) {
	case ed25519.PublicKey, *ecdsa.PublicKey:
	case *rsa.PublicKey:
		if bits := public.N.BitLen(); bits < minRSABits || bits > maxRSABits {
			return key{}, fmt.Errorf("an RSA key must have between %d and %d bits, not %d",
				minRSABits, maxRSABits, bits)
		}
	default:
		return key{}, fmt.Errorf("a key must be Ed25519, ECDSA or RSA, not %T", public)
	}
	der, err := x509.MarshalPKIXPublicKey(public)
	if err != nil {
		return key{}, err
	}
	public, err = x509.ParsePKIXPublicKey(der) // parsing checks the key's length, or its point on the curve
	return key{public, der}, err
}

// algorithms identify Ed25519, ECDSA and RSA.
var algorithms = []asn1.ObjectIdentifier{{1, 3, 101, 112}, {1, 2, 840, 10045, 2, 1}, {1, 2, 840, 113549, 1, 1, 1}}

// unknownAlgorithm returns the algorithm of der if der is a well-formed key of none of algorithms, and otherwise nil.
func unknownAlgorithm(der []byte) asn1.ObjectIdentifier {
	var info struct {
		pkix.AlgorithmIdentifier
		Key asn1.BitString
	}
	rest, err := asn1.Unmarshal(der, &info)
	if err != nil || len(rest) > 0 || slices.ContainsFunc(algorithms, info.Algorithm.Equal) {
		return nil
	}
	return info.Algorithm
}

func (k key) equal(other key) bool { return bytes.Equal(k.der, other.der) }

func (k key) fingerprint() string { return fmt.Sprintf("sha256:%x", sha256.Sum256(k.der)) }

// verifies reports whether signature is the signature of message by k.
func (k key) verifies(message, signature []byte) bool {
	digest := sha256.Sum256(message)
	switch public := k.public.(type) {
	case ed25519.PublicKey:
		return ed25519.Verify(public, message, signature)
	case *ecdsa.PublicKey:
		return ecdsa.VerifyASN1(public, digest[:], signature)
	case *rsa.PublicKey:
		return rsa.VerifyPKCS1v15(public, crypto.SHA256, digest[:], signature) == nil
	}
	return false
}

// A signer is a key together with its private half, which may be in another system such as a KMS.
type signer struct {
	key
	private crypto.Signer
}

// newSigner checks the key of private, and that private can sign.
func newSigner(private crypto.Signer) (signer, error) {
	if local, ok := private.(ed25519.PrivateKey); ok && len(local) != ed25519.PrivateKeySize {
		return signer{}, errors.New("the Ed25519 key has the wrong length")
	}
	k, err := newKey(private.Public())
	if err != nil {
		return signer{}, err
	}
	s := signer{k, private}
	_, err = s.signChecked([]byte("sandbox audit trial\n"))
	return s, err
}

// sign signs message. An Ed25519 key in this process needs no timeout and no check.
func (s signer) sign(message []byte) ([]byte, error) {
	if local, ok := s.private.(ed25519.PrivateKey); ok {
		return ed25519.Sign(local, message), nil
	}
	return s.signChecked(message)
}

// signChecked signs message through the [crypto.Signer] interface. That signer may hang or be faulty, so the call
// has a timeout, and the signature is verified.
func (s signer) signChecked(message []byte) ([]byte, error) {
	input := message
	hash := crypto.Hash(0)
	if _, signsWhole := s.public.(ed25519.PublicKey); !signsWhole {
		digest := sha256.Sum256(message)
		input = digest[:]
		hash = crypto.SHA256
	}
	var signature []byte
	signed := make(chan error, 1)
	go func() {
		var err error
		signature, err = s.private.Sign(rand.Reader, input, hash)
		signed <- err
	}()
	select {
	case err := <-signed:
		if err != nil {
			return nil, fmt.Errorf("the signer failed: %w", err)
		}
	case <-time.After(signTimeout):
		return nil, fmt.Errorf("the signer did not answer within %v", signTimeout)
	}
	if !s.verifies(message, signature) {
		return nil, errors.New("the signer's signature does not match its public key")
	}
	return signature, nil
}
