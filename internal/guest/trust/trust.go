// Package trust makes the programs in a guest accept the certificate authority of the egress gateway, beside the
// roots that they trust already. It writes new files and sets environment variables, and changes no file of the image.
package trust

import (
	"bytes"
	"crypto/sha1" // the checksum that Java's format requires
	"encoding/binary"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox/internal/proto/cabundle"
)

// bundleVariables are the environment variables that name a bundle which replaces a program's roots.
var bundleVariables = []string{
	"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "CARGO_HTTP_CAINFO",
	"AWS_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "NIX_SSL_CERT_FILE", "DENO_CERT",
	"NPM_CONFIG_CAFILE", // a cafile in an npmrc would shut out what Node adds
}

const (
	nodeVariable = "NODE_EXTRA_CA_CERTS"
	javaVariable = "JAVA_TOOL_OPTIONS"
	javaPassword = "changeit" // Java's default; the store holds nothing private
)

// Install writes trust stores that include authority into dir, and returns the environment variables to set over env
// so that programs use them. If the system has no roots, the stores hold fallback in their place, since the variables
// would hide any roots that are installed later.
func Install(dir string, authority, fallback []byte, env map[string]string) (map[string]string, error) {
	roots := cabundle.System()
	if len(roots) == 0 {
		roots = fallback
	}
	bundle := slices.Concat(roots, authority)
	variables := map[string]string{
		nodeVariable: dir + "/extra.pem",
		javaVariable: strings.TrimSpace("-Djavax.net.ssl.trustStore=" + dir + "/roots.jks " + env[javaVariable]),
		"APT_CONFIG": dir + "/apt.conf",
	}
	for _, name := range bundleVariables {
		if own := cabundle.Read(env[name]); !bytes.Contains(bundle, own) {
			bundle = append(bundle, own...)
		}
		variables[name] = dir + "/roots.pem"
	}
	aptConfig := `Acquire::https::CaInfo "` + dir + `/roots.pem";` + "\n"
	if own := env["APT_CONFIG"]; own != "" {
		aptConfig += "#include " + strconv.Quote(own) + ";\n"
	}

	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	files := map[string][]byte{
		"roots.pem": bundle,
		"extra.pem": append(cabundle.Read(env[nodeVariable]), authority...),
		"roots.jks": javaKeyStore(cabundle.Certificates(bundle)),
		"apt.conf":  []byte(aptConfig),
	}
	for name, contents := range files {
		if err := os.WriteFile(dir+"/"+name, contents, 0o644); err != nil {
			return nil, err
		}
	}
	return variables, nil
}

// javaKeyStore encodes trusted certificates in the JKS format, which every version of Java reads.
func javaKeyStore(certificates [][]byte) []byte {
	const (
		magic              = 0xfeedfeed
		version            = 2
		trustedCertificate = 2
		checksumSalt       = "Mighty Aphrodite"
	)
	order := binary.BigEndian
	appendText := func(out []byte, s string) []byte { return append(order.AppendUint16(out, uint16(len(s))), s...) }

	store := order.AppendUint32(nil, magic)
	store = order.AppendUint32(store, version)
	store = order.AppendUint32(store, uint32(len(certificates)))
	for i, der := range certificates {
		store = order.AppendUint32(store, trustedCertificate)
		store = appendText(store, strconv.Itoa(i)) // the alias
		store = order.AppendUint64(store, 0)       // the time of creation
		store = appendText(store, "X.509")
		store = order.AppendUint32(store, uint32(len(der)))
		store = append(store, der...)
	}
	var password []byte // in UTF-16
	for _, letter := range javaPassword {
		password = order.AppendUint16(password, uint16(letter))
	}
	checksum := sha1.Sum(slices.Concat(password, []byte(checksumSalt), store))
	return append(store, checksum[:]...)
}
