package sshbroker

import (
	"bytes"
	"cmp"
	"crypto/hmac"
	"crypto/sha1"
	"encoding/base64"
	"errors"
	"io/fs"
	"net"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/text/decode"
)

// This file reads known_hosts as OpenSSH does. Package knownhosts gives up a whole file for one line that it cannot
// parse, and takes an authority's key for a host's own.

// The markers that may start a line.
const (
	authorityMarker = "@cert-authority"
	revokedMarker   = "@revoked"
)

// An entry is a line of known_hosts.
type entry struct {
	marker, hosts string
	key           ssh.PublicKey
}

// readEntries reads files, or else whichever of the user's and the system's exist. It skips each line that it does not
// understand.
func readEntries(files []string) (entries []entry, _ error) {
	isDefault := len(files) == 0
	if isDefault {
		home, _ := os.UserHomeDir() // without one, there is only the system's file
		files = []string{filepath.Join(cmp.Or(home, "/"), ".ssh", "known_hosts"), "/etc/ssh/ssh_known_hosts"}
	}
	for _, file := range files {
		data, err := os.ReadFile(file)
		if isDefault && errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, errors.New("the host's known_hosts cannot be read") // the guest must not learn the path
		}
		for line := range strings.Lines(decode.Text(data)) {
			if e, ok := parseEntry(line); ok {
				entries = append(entries, e)
			}
		}
	}
	return entries, nil
}

// parseEntry reads [MARKER] HOSTS TYPE KEY [COMMENT].
func parseEntry(line string) (e entry, ok bool) {
	fields := strings.Fields(line)
	if len(fields) > 0 && strings.HasPrefix(fields[0], "@") {
		e.marker, fields = fields[0], fields[1:]
	}
	if len(fields) < 3 || strings.HasPrefix(fields[0], "#") {
		return e, false
	}
	e.hosts = fields[0]
	blob, err := base64.StdEncoding.DecodeString(fields[2])
	if err == nil {
		e.key, err = ssh.ParsePublicKey(blob)
	}
	return e, err == nil
}

// patternEscaper leaves "*" and "?" as the only characters that are special to [path.Match].
var patternEscaper = strings.NewReplacer(`\`, `\\`, `[`, `\[`)

// names reports whether the line is for name, which is HOST or [HOST]:PORT in lower case.
func (e entry) names(name string) (isNamed bool) {
	if hashed, isHashed := strings.CutPrefix(e.hosts, "|1|"); isHashed {
		encodedSalt, hash, _ := strings.Cut(hashed, "|")
		salt, _ := base64.StdEncoding.DecodeString(encodedSalt) // what is malformed gives another hash
		mac := hmac.New(sha1.New, salt)
		mac.Write([]byte(name))
		return hash == base64.StdEncoding.EncodeToString(mac.Sum(nil))
	}
	for pattern := range strings.SplitSeq(strings.ToLower(e.hosts), ",") {
		pattern, isNegated := strings.CutPrefix(pattern, "!")
		matches, _ := path.Match(patternEscaper.Replace(pattern), name) // an escaped pattern is valid
		if matches && isNegated {
			return false
		}
		isNamed = isNamed || matches
	}
	return isNamed
}

// A knownHost is what the known hosts say about one server.
type knownHost struct {
	keys, revoked []ssh.PublicKey
	authorities   []authority
}

// An authority may certify a server under the name principal.
type authority struct {
	key       ssh.PublicKey
	principal string
}

// lookUp finds a server by its addresses, each HOST:PORT or empty. Its keys are those of the first address that has
// any. As for ssh, a line without a port serves if there is none with it.
func lookUp(entries []entry, addresses ...string) (known knownHost) {
	for _, e := range entries {
		if e.marker == revokedMarker { // whichever hosts it names
			known.revoked = append(known.revoked, plainKey(e.key))
		}
	}
	for _, hasPort := range []bool{true, false} {
		for _, address := range addresses {
			address = strings.ToLower(address)
			host, _, err := net.SplitHostPort(address)
			switch {
			case err != nil:
			case hasPort:
				known.add(entries, knownhosts.Normalize(address), host)
			default:
				known.add(entries, host, host)
			}
		}
	}
	return known
}

// add takes the authorities for name, and its keys unless k has some already.
func (k *knownHost) add(entries []entry, name, principal string) {
	needsKeys := len(k.keys) == 0
	for _, e := range entries {
		switch {
		case e.marker == "" && needsKeys && e.names(name):
			k.keys = append(k.keys, e.key)
		case e.marker == authorityMarker && e.names(name):
			k.authorities = append(k.authorities, authority{e.key, principal})
		}
	}
}

// algorithms returns the kinds of key that can be checked, since a server shows only one. There are none for a server
// that is unknown.
func (k knownHost) algorithms() (names []string) {
	if len(k.authorities) > 0 {
		names = slices.DeleteFunc(ssh.SupportedAlgorithms().HostKeys, func(name string) bool {
			return !strings.Contains(name, "-cert-")
		})
	}
	for _, key := range k.keys {
		if key.Type() == ssh.KeyAlgoRSA {
			names = append(names, ssh.KeyAlgoRSASHA512, ssh.KeyAlgoRSASHA256)
		} else {
			names = append(names, key.Type())
		}
	}
	return names
}

// check is an [ssh.HostKeyCallback].
func (k knownHost) check(_ string, _ net.Addr, shown ssh.PublicKey) error {
	key := plainKey(shown)
	certificate, isCertified := shown.(*ssh.Certificate)
	fingerprint := ssh.FingerprintSHA256(key)
	switch {
	case hasKey(k.revoked, key), isCertified && hasKey(k.revoked, certificate.SignatureKey):
		return egress.Refuse("the server's host key, %s, is revoked in the host's known_hosts", fingerprint)
	case hasKey(k.keys, key), isCertified && k.trusts(certificate):
		return nil
	}
	return egress.Refuse("the server's host key, %s, is not the one in the host's known_hosts", fingerprint)
}

func (k knownHost) trusts(certificate *ssh.Certificate) bool {
	return certificate.CertType == ssh.HostCert && slices.ContainsFunc(k.authorities, func(a authority) bool {
		return isSameKey(a.key, certificate.SignatureKey) && new(ssh.CertChecker).CheckCert(a.principal, certificate) == nil
	})
}

// plainKey returns key without any certificate.
func plainKey(key ssh.PublicKey) ssh.PublicKey {
	if certificate, ok := key.(*ssh.Certificate); ok {
		return certificate.Key
	}
	return key
}

func isSameKey(a, b ssh.PublicKey) bool { return bytes.Equal(a.Marshal(), b.Marshal()) }

func hasKey(keys []ssh.PublicKey, key ssh.PublicKey) bool {
	return slices.ContainsFunc(keys, func(other ssh.PublicKey) bool { return isSameKey(other, key) })
}
