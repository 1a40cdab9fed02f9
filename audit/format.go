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

	"github.com/sandbox/sandbox/internal/text/decode"
)

const (
	// newestVersion is the version of new logs. Every version from 1 is read, and a resumed log keeps its version.
	newestVersion = 1
	// maxLine has room for a policy whose every byte is escaped.
	maxLine = 8 << 20
	// maxHeaderStart is how many bytes of a log are enough to read its version.
	maxHeaderStart = 32
)

// A line's tag is the name of its first JSON member, and says what kind of line it is.
const (
	headerTag = "sandbox-audit"
	keyTag    = "key"
	recordTag = "seq"
	sealTag   = "seal"
	// lastTag ends a bundle. A log loses that line when it is resumed, so no shorter part of a bundle is itself a bundle.
	lastTag = "last"
)

// tagOf returns the tag of line, or "" if line does not start like a JSON object.
func tagOf(line []byte) string {
	rest, opens := bytes.CutPrefix(line, []byte(`{"`))
	if tag, _, closes := bytes.Cut(rest[:min(len(rest), 32)], []byte(`":`)); opens && closes {
		return string(tag)
	}
	return ""
}

var idLetters = regexp.MustCompile(`^[a-z0-9][a-z0-9-]*$`)

// isID reports whether id can name a log.
func isID(id string) bool { return len(id) <= 64 && idLetters.MatchString(id) }

// headerLine returns the first line of the log id.
func headerLine(version int, id string) []byte {
	return fmt.Appendf(nil, "{%q:%d,\"log\":%q}\n", headerTag, version, id)
}

var headerStart = regexp.MustCompile(`^\{"` + headerTag + `":([1-9]\d{0,8})\D`)

// versionOf returns the version of the log that begins with start, or 0 if start is not the beginning of a log. It
// reads no further than the version, since everything after that may differ in a later version.
func versionOf(start []byte) (version int, _ error) {
	if match := headerStart.FindSubmatch(start); match != nil {
		version, _ = strconv.Atoi(string(match[1])) // the pattern allows only a few digits
	}
	if version > newestVersion {
		return 0, fmt.Errorf("%w: the record has version %d, and this release reads up to %d; upgrade",
			errors.ErrUnsupported, version, newestVersion)
	}
	return version, nil
}

// keyLine returns the line that names k as the key of the seals that follow.
func keyLine(k key) []byte {
	return fmt.Appendf(nil, "{%q:%q}\n", keyTag, base64.StdEncoding.EncodeToString(k.der))
}

// recordLine returns the line for r.
func recordLine(r Record) ([]byte, error) {
	var line bytes.Buffer
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(r)
	return line.Bytes(), err
}

// A chain is the hash of all the lines so far.
type chain [sha256.Size]byte

// add extends the chain by line.
func (c *chain) add(line []byte) {
	h := sha256.New()
	h.Write(c[:])
	h.Write(line)
	h.Sum(c[:0])
}

// A Head is a signed statement of everything that a log held at one time. If a head is kept where the log's holder
// cannot change it, no bundle can leave out the records that the head covers. A Head is stored as JSON.
type Head struct {
	Log     string `json:"log"`
	Records int64  `json:"records"`
	// Hash is in hexadecimal, and Signature in base64.
	Hash      string `json:"hash"`
	Signature string `json:"signature"`
}

// ParseHead reads a head from the JSON in a text file.
func ParseHead(text []byte) (h Head, _ error) {
	if err := json.Unmarshal([]byte(decode.Text(text)), &h); err != nil {
		return h, fmt.Errorf("the text is not a log's head: %w", err)
	}
	if h.Log == "" || h.Hash == "" || h.Signature == "" {
		return h, errors.New("the text is not a log's head: the log, the hash or the signature is missing")
	}
	return h, nil
}

// message returns the bytes that the signature of h covers, in a line with the given tag.
func (h Head) message(version int, tag string) []byte {
	return fmt.Appendf(nil, "sandbox audit %d %s\n%s\n%d\n%s\n", version, tag, h.Log, h.Records, h.Hash)
}

// line returns h as a seal or a last line, according to tag.
func (h Head) line(tag string) []byte {
	return fmt.Appendf(nil, `{%q:{"log":%q,"records":%d,"hash":%q,"signature":%q}}`+"\n",
		tag, h.Log, h.Records, h.Hash, h.Signature)
}

// parseSeal is the reverse of [Head.line]. It accepts only that exact spelling, so that no byte of the line can change.
func parseSeal(line []byte, tag string) (_ Head, ok bool) {
	var members map[string]Head
	ok = json.Unmarshal(line, &members) == nil && bytes.Equal(line, members[tag].line(tag))
	return members[tag], ok
}

// isSigned reports whether h has a valid signature by the given key, in its one canonical encoding.
func (h Head) isSigned(version int, tag string, by key) bool {
	signature, err := base64.StdEncoding.DecodeString(h.Signature)
	if err != nil || base64.StdEncoding.EncodeToString(signature) != h.Signature {
		return false
	}
	return by.verifies(h.message(version, tag), signature)
}

// A position is the end of a line in a log, with the count of records and the hash chain up to there.
type position struct {
	version         int
	log             string
	offset, records int64
	hash            chain
}

// startOf returns the position at the start of a new log.
func startOf(log string) position { return position{version: newestVersion, log: log} }

// advance moves p past line. The caller counts records.
func (p *position) advance(line []byte) {
	p.hash.add(line)
	p.offset += int64(len(line))
}

// isAt reports whether h describes the position p. It does not check the signature.
func (p position) isAt(h Head) bool {
	return h.Log == p.log && h.Records == p.records && h.Hash == hex.EncodeToString(p.hash[:])
}

// sign returns the head for the position p, signed for a line with the given tag.
func (p position) sign(tag string, s signer) (Head, error) {
	h := Head{Log: p.log, Records: p.records, Hash: hex.EncodeToString(p.hash[:])}
	signature, err := s.sign(h.message(p.version, tag))
	h.Signature = base64.StdEncoding.EncodeToString(signature)
	return h, err
}
