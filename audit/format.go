package audit

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
)

const (
	// newestVersion is that of new logs. Every one from 1 is read, and a log goes on in its own.
	newestVersion = 1
	// maxLine has room for a policy whose every byte is escaped.
	maxLine = 8 << 20
	// maxHeaderStart has room for the version.
	maxHeaderStart = 32
)

// A line's first member says what it is.
const (
	headerTag = "sandbox-audit"
	keyTag    = "key"
	recordTag = "seq"
	sealTag   = "seal"
	// lastTag ends a bundle. A log loses that line when it goes on, so no part of a bundle is one.
	lastTag = "last"
)

func tagOf(line []byte) string {
	rest, opens := bytes.CutPrefix(line, []byte(`{"`))
	if tag, _, closes := bytes.Cut(rest[:min(len(rest), 32)], []byte(`":`)); opens && closes {
		return string(tag)
	}
	return ""
}

var idLetters = regexp.MustCompile(`^[a-z0-9][a-z0-9-]*$`)

func isID(id string) bool { return len(id) <= 64 && idLetters.MatchString(id) }

func headerLine(version int, id string) []byte {
	return fmt.Appendf(nil, "{%q:%d,\"log\":%q}\n", headerTag, version, id)
}

var headerStart = regexp.MustCompile(`^\{"` + headerTag + `":([1-9]\d{0,8})\D`)

// versionOf needs only the start of a log, since all after that may differ in a later version. It gives 0 for what is no log.
func versionOf(start []byte) (version int, _ error) {
	if match := headerStart.FindSubmatch(start); match != nil {
		version, _ = strconv.Atoi(string(match[1])) // it is a few digits
	}
	if version > newestVersion {
		return 0, fmt.Errorf("%w: the record has version %d, and this release reads up to %d; upgrade", errors.ErrUnsupported, version, newestVersion)
	}
	return version, nil
}

func keyLine(k key) []byte {
	return fmt.Appendf(nil, "{%q:%q}\n", keyTag, base64.StdEncoding.EncodeToString(k.der))
}

func recordLine(r Record) ([]byte, error) {
	var line bytes.Buffer
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(r)
	return line.Bytes(), err
}

// A chain is the hash of all the lines so far.
type chain [sha256.Size]byte

func (c *chain) add(line []byte) {
	h := sha256.New()
	h.Write(c[:])
	h.Write(line)
	h.Sum(c[:0])
}

// A Head is a signed statement of all that a log held at one time. If one is kept
// where the log's holder cannot change it, no bundle can leave out what it covers.
// It is stored as JSON.
type Head struct {
	Log     string `json:"log"`
	Records int64  `json:"records"`
	// Hash is in hexadecimal, and Signature in base64.
	Hash      string `json:"hash"`
	Signature string `json:"signature"`
}

// ParseHead reads a head from JSON.
func ParseHead(text []byte) (h Head, _ error) {
	if err := json.Unmarshal(bytes.TrimPrefix(text, byteOrderMark), &h); err != nil {
		return h, fmt.Errorf("it is not a log's head: %w", err)
	}
	if h.Log == "" || h.Hash == "" || h.Signature == "" {
		return h, errors.New("it is not a log's head: it lacks the log, the hash or the signature")
	}
	return h, nil
}

func (h Head) message(version int, tag string) []byte {
	return fmt.Appendf(nil, "sandbox audit %d %s\n%s\n%d\n%s\n", version, tag, h.Log, h.Records, h.Hash)
}

func (h Head) line(tag string) []byte {
	return fmt.Appendf(nil, `{%q:{"log":%q,"records":%d,"hash":%q,"signature":%q}}`+"\n", tag, h.Log, h.Records, h.Hash, h.Signature)
}

// parseSeal takes only the one spelling of a line, so that no byte of it can change.
func parseSeal(line []byte, tag string) (_ Head, ok bool) {
	var members map[string]Head
	ok = json.Unmarshal(line, &members) == nil && bytes.Equal(line, members[tag].line(tag))
	return members[tag], ok
}

func (h Head) isSigned(version int, tag string, by key) bool {
	signature, err := base64.StdEncoding.DecodeString(h.Signature)
	return err == nil && base64.StdEncoding.EncodeToString(signature) == h.Signature && by.verifies(h.message(version, tag), signature)
}

// A position is the end of a line in a log.
type position struct {
	version         int
	log             string
	offset, records int64
	hash            chain
}

func startOf(log string) position { return position{version: newestVersion, log: log} }

func (p *position) advance(line []byte) {
	p.hash.add(line)
	p.offset += int64(len(line))
}

func (p position) isAt(h Head) bool {
	return h.Log == p.log && h.Records == p.records && h.Hash == hex.EncodeToString(p.hash[:])
}

func (p position) sign(tag string, s signer) (Head, error) {
	h := Head{Log: p.log, Records: p.records, Hash: hex.EncodeToString(p.hash[:])}
	signature, err := s.sign(h.message(p.version, tag))
	h.Signature = base64.StdEncoding.EncodeToString(signature)
	return h, err
}
