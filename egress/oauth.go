package egress

import (
	"bufio"
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"encoding/base64"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/sandbox/sandbox/internal/text/redact"
)

// A guest can trade a secret for a token at an OAuth endpoint. It gets that token sealed, as one more placeholder of
// the secret. The gateway keeps no table of those, so they still work after a pause or a fork.

const (
	issuedPrefix = "sandbox_token_"
	// maxTokenMessage bounds a request for a token, and its answer.
	maxTokenMessage = 256 << 10
	formType        = "application/x-www-form-urlencoded"
	byteOrderMark   = "\ufeff"
)

var (
	tokenPath = regexp.MustCompile(`(?i)(tokens?(\.\w+)?|oauth[\d.v/]*(access)?)/*(;.*)?$`)
	// credentialFields are the fields of a request for a token that may hold a placeholder.
	credentialFields = []string{"client_secret", "refresh_token", "subject_token"}
	issuedFields     = []string{"access_token", "refresh_token"}
	issuedToken      = regexp.MustCompile(issuedPrefix + `([0-9a-f]{16})([\w-]+)`)
	// issuedMember and issuedParameter match one of issuedFields in JSON, at any depth, and in a form. The groups are
	// what precedes the token, the field's name, and the token as it is written.
	issuedMember    = regexp.MustCompile(`("(access_token|refresh_token)"\s*:\s*")((?:[^"\\]|\\.)+)`)
	issuedParameter = regexp.MustCompile(`((?:^[\s\x{feff}]*|&)(access_token|refresh_token)=)([^&\s]+)`)
	// streamType matches the media types of bodies that need not end, which no OAuth endpoint uses.
	streamType = regexp.MustCompile(`event-?stream|ndjson|jsonl|json-seq|grpc|connect\+|multipart/x-mixed`)
)

// asksForToken reports whether req goes to what looks like an OAuth token endpoint, at a host that has a secret.
func (x *inspection) asksForToken(req *http.Request) bool {
	return strings.EqualFold(req.Method, http.MethodPost) && tokenPath.MatchString(path.Clean(req.URL.Path)) &&
		slices.ContainsFunc(x.rules.secrets, func(b binding) bool { return b.covers(x.session.to) })
}

// mayIssueToken reports whether the answer to req is to be searched for tokens.
func (x *inspection) mayIssueToken(req *http.Request) bool {
	return x.asksForToken(req) || req.Method == http.MethodPost && isForm(req.Header)
}

func isForm(header http.Header) bool {
	return strings.HasPrefix(strings.ToLower(header.Get("Content-Type")), formType)
}

// fillTokenRequest replaces the placeholders among the credentials in a request for a token, which is a form or a JSON
// object. It reports false, with the body as it was, for any other request.
func (x *inspection) fillTokenRequest(req *http.Request) (isFilled bool, _ error) {
	hasBody := req.Body != nil && req.Body != http.NoBody
	if !x.asksForToken(req) || !hasBody || streamType.MatchString(mediaType(req.Header)) {
		return false, nil
	}
	body, err := io.ReadAll(io.LimitReader(req.Body, maxTokenMessage))
	req.Body = readCloser{io.MultiReader(bytes.NewReader(body), req.Body), req.Body}
	message := parseTokenMessage(body)
	if err != nil || len(body) == maxTokenMessage || message.get("grant_type") == "" && message.get("client_id") == "" {
		return false, err
	}
	rest := parseTokenMessage(body)
	for _, field := range credentialFields {
		if message.get(field) == "" {
			continue
		}
		value, err := x.fill(place{inForm, field}, message.get(field))
		if err != nil {
			return false, err
		}
		isFilled = isFilled || value != message.get(field)
		message.set(field, value)
		rest.set(field, "")
	}
	if !isFilled {
		return false, nil
	}
	if err := x.checkNoSecrets(string(rest.encode())); err != nil {
		return false, err
	}
	body = message.encode()
	req.Body, req.ContentLength, req.TransferEncoding = readCloser{bytes.NewReader(body), req.Body}, int64(len(body)), nil
	return true, nil
}

// sealIssuedTokens replaces the tokens in a response, which has been decoded, with placeholders of the secret that the
// request carried. It returns false if the response may hold a token that it cannot replace.
func (x *inspection) sealIssuedTokens(response *http.Response) (ok bool, _ error) {
	isEndpoint, isStream := x.asksForToken(x.req), streamType.MatchString(mediaType(response.Header))
	if !isEndpoint && (isStream || !mayStartWithToken(response)) {
		return true, nil
	}
	if isStream {
		x.endBeforeToken(response)
		return true, nil
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxTokenMessage))
	response.Body = readCloser{io.MultiReader(bytes.NewReader(body), response.Body), response.Body}
	if err != nil {
		return false, err
	}
	if len(body) == maxTokenMessage {
		x.endBeforeToken(response)
		return true, nil
	}
	sealed, tokens := x.sealMessage(body)
	if bytes.Equal(sealed, body) {
		return !isEndpoint || !unreadToken.Match(body), nil
	}
	redactHeader(response.Header, redact.New(tokens...))
	dropDigests(response.Header)
	replaceBody(response, response.StatusCode, sealed)
	return true, nil
}

// endBeforeToken has a response that cannot be read whole fail where it names a token. A guest may get such an answer
// on purpose, by the type that it accepts or with a long field that the server gives back.
func (x *inspection) endBeforeToken(response *http.Response) {
	s := x.session
	refuse := func(string) error {
		return s.gateway.report(s.to, x.event(), deny(s.to, UnreadableResponse, x.injected...))
	}
	watched := redact.New(issuedFields...).Watch(response.Body, framingOf(response.Header), refuse)
	response.Body = readCloser{watched, response.Body}
}

// mayStartWithToken reports whether the answer to a form is OAuth's, and leaves its body as it was. Any body passes for
// a form with curl -d, so the answer may be a stream: of one with no length, only the first JSON object is awaited.
func mayStartWithToken(response *http.Response) bool {
	var seen bytes.Buffer
	body := response.Body
	defer func() { response.Body = readCloser{io.MultiReader(&seen, body), body} }()
	start := io.TeeReader(io.LimitReader(body, maxTokenMessage), &seen)
	var first []byte
	switch {
	case isForm(response.Header), response.ContentLength >= 0 && response.ContentLength < maxTokenMessage:
		first, _ = io.ReadAll(start) // the body gives its error again
	case strings.HasSuffix(mediaType(response.Header), "json"):
		first = firstObject(start)
	}
	message := parseTokenMessage(first)
	return slices.ContainsFunc(issuedFields, func(field string) bool { return message.get(field) != "" })
}

// firstObject returns the JSON object with which r starts, or nil as soon as r starts with anything else.
func firstObject(r io.Reader) []byte {
	text := bufio.NewReader(r)
	for {
		next, _, err := text.ReadRune()
		if err != nil || !strings.ContainsRune("{ \t\r\n"+byteOrderMark, next) {
			return nil
		}
		if next == '{' {
			var object json.RawMessage
			_ = json.NewDecoder(io.MultiReader(strings.NewReader("{"), text)).Decode(&object) // it stays nil on an error
			return object
		}
	}
}

// sealMessage replaces the tokens in a JSON object or a form, and changes nothing else. It also returns those that are
// long enough to be recognized elsewhere.
func (x *inspection) sealMessage(body []byte) (sealed []byte, tokens []string) {
	pattern, unescape := issuedMember, unescapeJSON
	if message := parseTokenMessage(body); message.form != nil {
		pattern, unescape = issuedParameter, url.QueryUnescape
	} else if message.object == nil {
		return body, nil
	}
	var pairs []string
	text := pattern.ReplaceAllStringFunc(string(body), func(field string) string {
		parts := pattern.FindStringSubmatch(field)
		before, name, written := parts[1], parts[2], parts[3]
		token, _ := unescape(written)       // the message has been parsed
		if strings.Trim(token, "*") == "" { // the server has given back what it was sent, which is masked by now
			return before + x.sentPlaceholder
		}
		x.session.gateway.noteValue(x.grantor.name+"."+name, token)
		placeholder := x.grantor.seal(x.session.gateway.opts.Identity, token)
		if len(token) >= minSecret {
			tokens = append(tokens, written, token)
			pairs = append(pairs, written, placeholder, token, placeholder)
		}
		return before + placeholder
	})
	// A server may give the same token under a second name, as a registry does.
	return []byte(strings.NewReplacer(pairs...).Replace(text)), tokens
}

func unescapeJSON(written string) (text string, err error) {
	err = json.Unmarshal([]byte(`"`+written+`"`), &text)
	return text, err
}

// unreadToken matches a token in a form that is not OAuth's own, such as XML.
var unreadToken = regexp.MustCompile(`(access|refresh)_token(>|\\?"\s*:\s*\\?"|=)[^\s"<&]{8}`)

// A grantor is a secret that a request carries, with its value.
type grantor struct{ name, value string }

// cipher depends on the secret's value, so that what is stored of a sandbox is not enough to open its tokens.
func (g grantor) cipher(id *Identity) cipher.AEAD {
	block, _ := aes.NewCipher(id.Derive("token\x00" + g.name + "\x00" + g.value)) // the key has 32 bytes
	aead, _ := cipher.NewGCMWithRandomNonce(block)                                // the block is AES
	return aead
}

func (g grantor) seal(id *Identity, token string) string {
	sealed := g.cipher(id).Seal(nil, nil, []byte(token), nil)
	return issuedPrefix + id.mark(g.name) + base64.RawURLEncoding.EncodeToString(sealed)
}

// openIssued finds in text a token that was sealed under one of a secret's values.
func openIssued(id *Identity, name string, values [2]string, text string) (placeholder, token string) {
	parts := issuedToken.FindStringSubmatch(text)
	if parts == nil {
		return "", ""
	}
	sealed, _ := base64.RawURLEncoding.DecodeString(parts[2]) // what is malformed does not open
	for _, value := range values {
		plain, err := grantor{name, value}.cipher(id).Open(nil, nil, sealed, nil)
		if err == nil && httpguts.ValidHeaderFieldValue(string(plain)) {
			return parts[0], string(plain)
		}
	}
	return "", ""
}

// A tokenMessage is a JSON object if it has members, and otherwise a form.
type tokenMessage struct {
	object map[string]json.RawMessage
	form   url.Values
}

func parseTokenMessage(body []byte) (m tokenMessage) {
	body = bytes.TrimPrefix(body, []byte(byteOrderMark))
	if json.Unmarshal(body, &m.object) == nil && m.object != nil {
		return m
	}
	form, err := url.ParseQuery(strings.TrimSpace(string(body)))
	if err != nil || bytes.ContainsAny(body, "<{") {
		return tokenMessage{}
	}
	return tokenMessage{form: form}
}

// get returns "" unless the field has exactly one string.
func (m tokenMessage) get(field string) (value string) {
	if len(m.form[field]) == 1 {
		return m.form[field][0]
	}
	_ = json.Unmarshal(m.object[field], &value) // any other type is no token
	return value
}

func (m tokenMessage) set(field, value string) {
	if m.object == nil {
		m.form.Set(field, value)
		return
	}
	m.object[field], _ = json.Marshal(value) // a string always marshals
}

func (m tokenMessage) encode() []byte {
	if m.object == nil {
		return []byte(m.form.Encode())
	}
	text, _ := json.Marshal(m.object) // its members are valid
	return text
}
