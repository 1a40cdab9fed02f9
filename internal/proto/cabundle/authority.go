package cabundle

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"time"

	"github.com/sandbox/sandbox/provider"
)

// Name is in the name of each file that holds only an [Authority], and in the target of each link to one.
const Name = "sandbox-gateway"

// These files hold only an [Authority].
const (
	// Anchor is where update-ca-certificates finds it on Debian and Alpine.
	Anchor = "/usr/local/share/ca-certificates/" + Name + ".crt"
	// InDirectory is in the directory that OpenSSL and Go search.
	InDirectory = "/etc/ssl/certs/" + Name + ".pem"
)

// OtherAnchors take the place of [Anchor] on Red Hat, SUSE and Arch. Each is written only if its directory exists.
var OtherAnchors = []string{
	"/etc/pki/ca-trust/source/anchors/" + Name + ".crt",
	"/etc/pki/trust/anchors/" + Name + ".crt",
	"/etc/ca-certificates/trust-source/anchors/" + Name + ".crt",
}

// KeyStoreName is the name of each of Java's trust stores.
const KeyStoreName = "cacerts"

// AddedDirTime is the modification time of each directory that the agent makes for an [Authority]. A save leaves such a
// directory out while it holds nothing else.
var AddedDirTime = time.Date(2003, time.July, 19, 11, 37, 53, 0, time.UTC)

// markPrefix comes before a mark: in a comment of a bundle, and in an alias of a key store.
const markPrefix = Name + " "

// An Authority is the certificate of one sandbox's gateway. A store is a bundle or, under [KeyStoreName], a key store.
//
// The agent adds the authority to a guest's stores, and each save takes it out again. With it the agent may add a
// mark, which says that the store was otherwise as the sandbox's image has it. While the mark fits, the save leaves
// the whole file out, so that it does not even count as changed.
type Authority struct {
	der []byte
	// sandbox is a part of each mark, since the same store may be a change in a later sandbox.
	sandbox string
}

// NewAuthority takes a certificate in PEM, and the id of the sandbox.
func NewAuthority(certificate []byte, sandbox string) (Authority, error) {
	certificates := Certificates(certificate)
	if len(certificates) != 1 {
		return Authority{}, errors.New("the gateway's authority is not one certificate")
	}
	return Authority{certificates[0], sandbox}, nil
}

// DER returns the certificate.
func (a Authority) DER() []byte { return a.der }

// PEM returns the certificate as text.
func (a Authority) PEM() []byte { return encode(a.der) }

// Policies returns the files with which browsers trust the authority, by path. Browsers ignore the system's stores.
func (a Authority) Policies() map[string][]byte {
	chromium := fmt.Appendf(nil, `{"CACertificates": [%q]}`+"\n", base64.StdEncoding.EncodeToString(a.der))
	firefox := fmt.Appendf(nil, `{"policies": {"Certificates": {"Install": [%q]}}}`+"\n", InDirectory)
	const inChromium = "/policies/managed/" + Name + ".json"
	return map[string][]byte{
		"/etc/chromium" + inChromium:               chromium,
		"/etc/opt/chrome" + inChromium:             chromium,
		"/etc/opt/chrome_for_testing" + inChromium: chromium,
		"/etc/firefox/policies/policies.json":      firefox,
	}
}

// AddTo returns a store's contents with the authority, or nil if the store has it already. file describes the store,
// with its absolute path. If isUnchanged is set, the result has a mark.
func (a Authority) AddTo(file provider.Entry, contents []byte, isUnchanged bool) ([]byte, error) {
	label := func(rest []byte) string {
		if isUnchanged {
			return markPrefix + a.mark(file, rest)
		}
		return markPrefix + "added"
	}
	if path.Base(file.Path) == KeyStoreName {
		store, err := parseKeyStore(contents)
		if err != nil || slices.ContainsFunc(store, a.isIn) {
			return nil, err
		}
		return append(store, keyStoreEntry{alias: label(store.encode()), certificate: a.der}).encode(), nil
	}
	if bytes.Contains(contents, a.PEM()) {
		return nil, nil
	}
	if len(contents) > 0 && !bytes.HasSuffix(contents, []byte("\n")) {
		contents = append(slices.Clip(contents), '\n')
	}
	return slices.Concat(contents, []byte("# "+label(contents)+"\n"), a.PEM()), nil
}

// RemoveFrom returns a file's contents without the authority. isUnchanged says that the file had a mark that fits. The
// file need not be a store, and may be hostile.
func (a Authority) RemoveFrom(file provider.Entry, contents []byte) (rest []byte, isUnchanged bool) {
	remove := a.removeFromBundle
	if path.Base(file.Path) == KeyStoreName {
		remove = a.removeFromKeyStore
	}
	rest, label := remove(contents)
	return rest, label != "" && label == markPrefix+a.mark(file, rest)
}

// mark returns a digest of all that a save would keep of a file.
func (a Authority) mark(file provider.Entry, contents []byte) string {
	sum := sha256.New()
	fmt.Fprintln(sum, a.sandbox, file.Path, file.Mode, file.UID, file.GID, file.ModTime.Unix())
	sum.Write(contents)
	return fmt.Sprintf("%.16x", sum.Sum(nil))
}

func (a Authority) isIn(entry keyStoreEntry) bool { return bytes.Equal(entry.certificate, a.der) }

// removeFromKeyStore also returns the authority's alias.
func (a Authority) removeFromKeyStore(contents []byte) (rest []byte, label string) {
	store, _ := parseKeyStore(contents) // the agent adds nothing to a store that it cannot read
	i := slices.IndexFunc(store, a.isIn)
	if i < 0 {
		return contents, ""
	}
	label = store[i].alias
	return slices.DeleteFunc(store, a.isIn).encode(), label
}

// removeFromBundle also removes and returns the comment that names the authority. p11-kit writes such comments too, and
// may follow a certificate with OpenSSL's trust settings.
func (a Authority) removeFromBundle(contents []byte) (rest []byte, label string) {
	const begin = "-----BEGIN "
	before, after, isFound := bytes.Cut(contents, []byte(begin))
	rest = slices.Clone(before)
	for isFound {
		var section []byte
		section, after, isFound = bytes.Cut(after, []byte(begin))
		section = append([]byte(begin), section...)
		block, trailer := pem.Decode(section)
		if block == nil || !bytes.HasPrefix(block.Bytes, a.der) {
			rest = append(rest, section...)
			continue
		}
		const longestComment = 64
		if comment := ownComment.FindSubmatch(rest[max(0, len(rest)-longestComment):]); comment != nil {
			label = string(comment[1])
			rest = rest[:len(rest)-len(comment[0])]
		}
		rest = append(rest, trailer...)
	}
	return rest, label
}

var (
	// ownComment matches a comment that names an authority: by [Name] and a mark, or by its subject, as p11-kit does.
	ownComment = regexp.MustCompile(`# (sandbox[- ]gateway \w+)\n$`)
	// ownFile also matches the names that Alpine's and Red Hat's tools give the authority's file.
	ownFile = regexp.MustCompile(`^(ca-cert-)?sandbox[-_]gateway(_[A-Z2-7]{8})?\.(crt|pem|json)$`)
)

// IsOwnFile reports whether a path has the name of a file that holds only an authority.
func IsOwnFile(name string) bool { return ownFile.MatchString(path.Base(name)) }
