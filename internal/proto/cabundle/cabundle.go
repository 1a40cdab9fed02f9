// Package cabundle reads and changes trust stores: bundles, which are files of certificate authorities in PEM, and
// Java's key stores. The agent adds the egress gateway's authority to a guest's stores, and the host takes it out of
// what it saves.
package cabundle

import (
	"encoding/pem"
	"io"
	"os"

	"github.com/sandbox/sandbox/internal/sys/fileops"
)

// MaxStoreSize is how many bytes of a store are read.
const MaxStoreSize = 2 << 20

// SystemPaths are where Linux distributions keep their root certificates.
var SystemPaths = []string{
	"/etc/ssl/certs/ca-certificates.crt",
	"/etc/pki/tls/certs/ca-bundle.crt",
	"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
	"/etc/ssl/ca-bundle.pem",
	"/etc/ssl/cert.pem",
}

// System returns the root certificates of the running system in PEM, or nil if it has none.
func System() []byte {
	for _, path := range SystemPaths {
		if roots := Read(path); len(roots) > 0 {
			return roots
		}
	}
	return nil
}

// Read returns the certificates in the file at path in PEM, or nil if the file cannot be read. It drops everything
// else in the file, so that a caller which publishes the result cannot publish a private key.
func Read(path string) []byte {
	file, err := os.OpenFile(path, os.O_RDONLY|fileops.NonBlock, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	data, _ := io.ReadAll(io.LimitReader(file, MaxStoreSize)) // what was read before an error is still of use
	var bundle []byte
	for _, der := range Certificates(data) {
		bundle = append(bundle, encode(der)...)
	}
	return bundle
}

func encode(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

// Certificates returns each certificate of a bundle in DER.
func Certificates(bundle []byte) [][]byte {
	var certificates [][]byte
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			certificates = append(certificates, block.Bytes)
		}
	}
	return certificates
}
