package audit

import (
	"crypto"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/text/decode"
)

// LocalKey returns the private key in the PEM file at path. If there is no file, it first makes an Ed25519 key there.
func LocalKey(path string) (crypto.Signer, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err := createKey(path); err != nil {
			return nil, err
		}
		text, err = os.ReadFile(path)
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

// createKey writes a new key to path. It links the file into place, so that the first of two processes wins.
func createKey(path string) error {
	_, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return err
	}
	der, err := x509.MarshalPKCS8PrivateKey(private)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	draft := path + hostfs.DraftMark + rand.Text()
	if err := hostfs.WriteDurably(draft, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})); err != nil {
		return err
	}
	defer os.Remove(draft)
	if err := os.Link(draft, path); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return hostfs.SyncDir(filepath.Dir(path))
}

// pemBlocks returns the PEM blocks in a text file.
func pemBlocks(data []byte) (blocks []*pem.Block) {
	// Several files may have been joined, each with its own byte order mark, so each line is decoded as well.
	var text []byte
	for line := range strings.Lines(decode.Text(data)) {
		text = append(text, decode.Text([]byte(line))...)
	}
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		blocks = append(blocks, block)
	}
	return blocks
}

// ParseKeys reads one or more public keys in PEM, the form that [Store.PublicKey] returns.
func ParseKeys(text []byte) (keys []crypto.PublicKey, _ error) {
	for _, block := range pemBlocks(text) {
		if block.Type != "PUBLIC KEY" {
			return nil, fmt.Errorf("the text holds a %.40q, not a public key", block.Type)
		}
		public, err := x509.ParsePKIXPublicKey(block.Bytes)
		if err != nil {
			return nil, err
		}
		keys = append(keys, public)
	}
	if len(keys) == 0 {
		return nil, errors.New("the text holds no public key in PEM")
	}
	return keys, nil
}
