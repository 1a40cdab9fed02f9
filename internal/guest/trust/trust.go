//go:build linux

// Package trust makes the programs in a guest accept the certificate authority of the egress gateway, beside the
// roots that they trust already. It puts the authority where programs look, so that it is found under sudo and with an
// empty environment too. Saves take it out again: see [cabundle.Authority].
package trust

import (
	"crypto/sha1"
	"crypto/x509"
	"encoding/asn1"
	"encoding/binary"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/proto/cabundle"
)

// keyStorePatterns match the trust stores of the usual Java installations.
var keyStorePatterns = []string{
	"/etc/ssl/certs/java/cacerts", "/etc/pki/ca-trust/extracted/java/cacerts",
	"/usr/lib/jvm/*/lib/security/cacerts", "/usr/lib/jvm/*/jre/lib/security/cacerts",
	"/usr/java/*/lib/security/cacerts", "/opt/java/*/lib/security/cacerts",
}

// Options describe the guest.
type Options struct {
	Authority cabundle.Authority
	// Roots are for an image that has none.
	Roots []byte
	// Env holds the variables that commands start with.
	Env map[string]string
	// Dir is where the files go that only variables lead to. It must be in no snapshot.
	Dir string
	// IsOriginal takes a file's change time, and reports whether the file must be as the guest got it.
	IsOriginal func(changed time.Time) bool
}

// Install puts the authority in the guest's stores, and returns the variables to set for the programs that read none.
// A store that cannot be changed, as on a full disk or in a bind, is made up for with more variables.
func Install(opts Options) (map[string]string, error) {
	files, err := newRootFiles(opts.Authority, opts.IsOriginal)
	if err != nil {
		return nil, err
	}
	defer files.finish()
	bundle, bundlesErr := addToBundles(files, opts.Roots)
	keyStoresErr := addToKeyStores(files, opts.Env["JAVA_HOME"])
	addOwnFiles(files)
	if bundlesErr != nil {
		bundle = ""
	}
	return writeVariables(opts, bundle, keyStoresErr == nil)
}

// addToBundles adds the authority to each of the system's bundles, and returns the path of the first. If there is none,
// it makes one of roots.
func addToBundles(files *rootFiles, roots []byte) (first string, _ error) {
	for _, name := range cabundle.SystemPaths {
		if _, err := os.Stat(name); err != nil {
			continue
		}
		if err := files.addToStore(name); err != nil {
			return "", err
		}
		if first == "" {
			first = name
		}
	}
	if first != "" {
		return first, nil
	}
	return cabundle.SystemPaths[0], files.createBundle(cabundle.SystemPaths[0], roots)
}

// addToKeyStores adds the authority to as many of Java's stores as it can, and returns the last failure.
func addToKeyStores(files *rootFiles, javaHome string) (failure error) {
	patterns := keyStorePatterns
	if javaHome != "" {
		patterns = append(slices.Clip(patterns), javaHome+"/lib/security/cacerts", javaHome+"/jre/lib/security/cacerts")
	}
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(pattern) // a JAVA_HOME that is no pattern matches nothing
		for _, match := range matches {
			if _, err := os.Stat(match); err != nil {
				continue // a link that leads nowhere
			}
			if err := files.addToStore(match); err != nil {
				failure = err
			}
		}
	}
	return failure
}

// addOwnFiles writes the files that hold only the authority. No variable could make up for one, so it ignores failures.
func addOwnFiles(files *rootFiles) {
	certificate := files.authority.PEM()
	for _, anchor := range cabundle.OtherAnchors {
		if _, err := os.Stat(path.Dir(anchor)); err == nil {
			_ = files.create(anchor, certificate)
		}
	}
	// With this link in place, update-ca-certificates has nothing to report.
	if files.create(cabundle.Anchor, certificate) == nil {
		_ = files.link(cabundle.Anchor, cabundle.InDirectory)
	} else {
		_ = files.create(cabundle.InDirectory, certificate)
	}
	if hash, err := subjectHash(files.authority.DER()); err == nil {
		dir, name := path.Split(cabundle.InDirectory)
		_ = files.link(name, fmt.Sprintf("%s%08x.0", dir, hash))
	}
	for name, policy := range files.authority.Policies() {
		_, err := os.Lstat(name)
		if err != nil || cabundle.IsOwnFile(name) { // Firefox has one file, which may be the image's
			_ = files.create(name, policy)
		}
	}
}

// subjectHash returns the number under which OpenSSL looks for a certificate in a directory. It is a digest of the
// subject in lower case, which is only a common name for a gateway.
func subjectHash(der []byte) (uint32, error) {
	certificate, err := x509.ParseCertificate(der)
	if err != nil {
		return 0, err
	}
	type attribute struct {
		Type  asn1.ObjectIdentifier
		Value string `asn1:"utf8"`
	}
	commonName := attribute{asn1.ObjectIdentifier{2, 5, 4, 3}, strings.ToLower(certificate.Subject.CommonName)}
	canonical, err := asn1.MarshalWithParams([]attribute{commonName}, "set")
	sum := sha1.Sum(canonical)
	return binary.LittleEndian.Uint32(sum[:]), err
}
