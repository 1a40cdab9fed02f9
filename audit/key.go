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
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

const (
	signTimeout            = 30 * time.Second
	minRSABits, maxRSABits = 2048, 8192
)

// A key is a public one, of a type that the format allows.
type key struct {
	public crypto.PublicKey
	der    []byte
}

func newKey(public crypto.PublicKey) (key, error) {
	switch public := public.(type) {
	case ed25519.PublicKey, *ecdsa.PublicKey:
	case *rsa.PublicKey:
		if bits := public.N.BitLen(); bits < minRSABits || bits > maxRSABits {
			return key{}, fmt.Errorf("an RSA key must have between %d and %d bits, not %d", minRSABits, maxRSABits, bits)
		}
	default:
		return key{}, fmt.Errorf("a key must be Ed25519, ECDSA or RSA, not %T", public)
	}
	der, err := x509.MarshalPKIXPublicKey(public)
	if err == nil {
		public, err = x509.ParsePKIXPublicKey(der) // which checks its length, or its point
	}
	return key{public, der}, err
}

// algorithms are Ed25519, ECDSA and RSA.
var algorithms = []asn1.ObjectIdentifier{{1, 3, 101, 112}, {1, 2, 840, 10045, 2, 1}, {1, 2, 840, 113549, 1, 1, 1}}

// unknownAlgorithm is nil unless der is a well-formed key of some other.
func unknownAlgorithm(der []byte) asn1.ObjectIdentifier {
	var info struct {
		pkix.AlgorithmIdentifier
		Key asn1.BitString
	}
	if rest, err := asn1.Unmarshal(der, &info); err != nil || len(rest) > 0 || slices.ContainsFunc(algorithms, info.Algorithm.Equal) {
		return nil
	}
	return info.Algorithm
}

func (k key) equal(other key) bool { return bytes.Equal(k.der, other.der) }

func (k key) fingerprint() string { return fmt.Sprintf("sha256:%x", sha256.Sum256(k.der)) }

func (k key) verifies(message, signature []byte) bool {
	switch digest := sha256.Sum256(message); public := k.public.(type) {
	case ed25519.PublicKey:
		return ed25519.Verify(public, message, signature)
	case *ecdsa.PublicKey:
		return ecdsa.VerifyASN1(public, digest[:], signature)
	case *rsa.PublicKey:
		return rsa.VerifyPKCS1v15(public, crypto.SHA256, digest[:], signature) == nil
	}
	return false
}

// A signer has the private half of its key, or can reach it.
type signer struct {
	key
	private crypto.Signer
}

func newSigner(private crypto.Signer) (signer, error) {
	if local, ok := private.(ed25519.PrivateKey); ok && len(local) != ed25519.PrivateKeySize {
		return signer{}, errors.New("the Ed25519 key has the wrong length")
	}
	k, err := newKey(private.Public())
	s := signer{k, private}
	if err == nil {
		_, err = s.signElsewhere([]byte("sandbox audit trial\n"))
	}
	return s, err
}

func (s signer) sign(message []byte) ([]byte, error) {
	if local, ok := s.private.(ed25519.PrivateKey); ok {
		return ed25519.Sign(local, message), nil
	}
	return s.signElsewhere(message)
}

// signElsewhere neither waits for ever, nor takes a signature on trust.
func (s signer) signElsewhere(message []byte) ([]byte, error) {
	input, hash := message, crypto.Hash(0)
	if _, signsWhole := s.public.(ed25519.PublicKey); !signsWhole {
		digest := sha256.Sum256(message)
		input, hash = digest[:], crypto.SHA256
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

// LocalKey returns the private key in a PEM file, and first makes an Ed25519 one if there is no file.
func LocalKey(path string) (crypto.Signer, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err = createKey(path); err == nil {
			text, err = os.ReadFile(path)
		}
	}
	if err != nil {
		return nil, err
	}
	blocks := pemBlocks(text)
	if len(blocks) != 1 {
		return nil, fmt.Errorf("%s must hold one private key, in PEM", path)
	}
	parsed, err := x509.ParsePKCS8PrivateKey(blocks[0].Bytes)
	if private, ok := parsed.(crypto.Signer); ok && err == nil {
		return private, nil
	}
	return nil, fmt.Errorf("%s does not hold a signing key in PKCS #8", path)
}

func createKey(path string) error {
	_, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return err
	}
	der, err := x509.MarshalPKCS8PrivateKey(private)
	if err := errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o700)); err != nil {
		return err
	}
	draft := path + hostfs.DraftMark + rand.Text()
	if err := hostfs.WriteDurably(draft, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})); err != nil {
		return err
	}
	defer os.Remove(draft)
	if err := os.Link(draft, path); err != nil && !errors.Is(err, fs.ErrExist) { // another process may have been first
		return err
	}
	return hostfs.SyncDir(filepath.Dir(path))
}

var byteOrderMark = []byte("\ufeff")

func pemBlocks(text []byte) (blocks []*pem.Block) {
	for block, rest := pem.Decode(bytes.ReplaceAll(text, byteOrderMark, nil)); block != nil; block, rest = pem.Decode(rest) {
		blocks = append(blocks, block)
	}
	return blocks
}

// ParseKeys reads one or more public keys in PEM, as [Store.PublicKey] gives one.
func ParseKeys(text []byte) (keys []crypto.PublicKey, _ error) {
	for _, block := range pemBlocks(text) {
		if block.Type != "PUBLIC KEY" {
			return nil, fmt.Errorf("it holds a %.40q, not a public key", block.Type)
		}
		public, err := x509.ParsePKIXPublicKey(block.Bytes)
		if err != nil {
			return nil, err
		}
		keys = append(keys, public)
	}
	if len(keys) == 0 {
		return nil, errors.New("it holds no public key in PEM")
	}
	return keys, nil
}
