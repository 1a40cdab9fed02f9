// Package trust makes the programs in a guest accept a gateway's authority,
// beside the roots that they had. It changes no file of the image.
package trust

import (
	"bytes"
	"crypto/sha1" // the checksum that Java's format requires
	"encoding/binary"
	"encoding/pem"
	"errors"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox/internal/sys/fileops"
)

const maxBundle = 2 << 20

// Where distributions keep their roots.
var systemBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem",
}

// Each of these replaces a program's roots.
var bundleVariables = []string{
	"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE",
	"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "NIX_SSL_CERT_FILE", "DENO_CERT",
	"NPM_CONFIG_CAFILE", // a cafile in an npmrc would shut out what Node adds
}

const (
	nodeVariable = "NODE_EXTRA_CA_CERTS"
	javaVariable = "JAVA_TOOL_OPTIONS"
	javaPassword = "changeit" // Java's default; the store holds nothing private
)

// read returns only certificates, so that it cannot make a private file public.
func read(path string) (certificates []byte) {
	file, err := os.OpenFile(path, os.O_RDONLY|fileops.NonBlock, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	data, _ := io.ReadAll(io.LimitReader(file, maxBundle)) // what was read is still of use
	for _, der := range decode(data) {
		certificates = append(certificates, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	return certificates
}

func decode(bundle []byte) (certificates [][]byte) {
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			certificates = append(certificates, block.Bytes)
		}
	}
	return certificates
}

// SystemRoots returns this system's bundle, or nil.
func SystemRoots() []byte {
	for _, path := range systemBundles {
		if roots := read(path); len(roots) > 0 {
			return roots
		}
	}
	return nil
}

// Install writes files into dir, and returns the variables to set over env. It
// uses fallback where the system has no roots, since they may be installed later.
func Install(dir string, authority, fallback []byte, env map[string]string) (map[string]string, error) {
	roots := SystemRoots()
	if len(roots) == 0 {
		roots = fallback
	}
	bundle := slices.Concat(roots, authority)
	set := map[string]string{
		nodeVariable: dir + "/extra.pem",
		javaVariable: strings.TrimSpace("-Djavax.net.ssl.trustStore=" + dir + "/roots.jks " + env[javaVariable]),
		"APT_CONFIG": dir + "/apt.conf",
	}
	for _, name := range bundleVariables {
		if own := read(env[name]); !bytes.Contains(bundle, own) {
			bundle = append(bundle, own...)
		}
		set[name] = dir + "/roots.pem"
	}
	apt := `Acquire::https::CaInfo "` + dir + `/roots.pem";` + "\n"
	if own := env["APT_CONFIG"]; own != "" {
		apt += "#include " + strconv.Quote(own) + ";\n"
	}
	return set, errors.Join(
		os.MkdirAll(dir, 0o755),
		os.WriteFile(dir+"/roots.pem", bundle, 0o644),
		os.WriteFile(dir+"/extra.pem", append(read(env[nodeVariable]), authority...), 0o644),
		os.WriteFile(dir+"/roots.jks", javaKeyStore(decode(bundle)), 0o644),
		os.WriteFile(dir+"/apt.conf", []byte(apt), 0o644))
}

// javaKeyStore writes trusted certificates in the JKS format, which every Java reads.
func javaKeyStore(certificates [][]byte) []byte {
	const magic, version, trustedCertificate = 0xfeedfeed, 2, 2
	order := binary.BigEndian
	text := func(out []byte, s string) []byte { return append(order.AppendUint16(out, uint16(len(s))), s...) }
	store := order.AppendUint32(order.AppendUint32(order.AppendUint32(nil, magic), version), uint32(len(certificates)))
	for i, der := range certificates {
		store = text(order.AppendUint32(store, trustedCertificate), strconv.Itoa(i))
		store = text(order.AppendUint64(store, 0), "X.509")
		store = append(order.AppendUint32(store, uint32(len(der))), der...)
	}
	var password []byte
	for _, letter := range javaPassword {
		password = order.AppendUint16(password, uint16(letter))
	}
	checksum := sha1.Sum(slices.Concat(password, []byte("Mighty Aphrodite"), store))
	return append(store, checksum[:]...)
}
