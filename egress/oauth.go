package egress

import (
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
)

// A guest can trade a secret for a token at an OAuth endpoint. It gets that token sealed, as one more placeholder of
// the secret. The gateway keeps no table of those, so they still work after a pause or a fork.

const (
	issuedPrefix = "sandbox_token_"
	// maxTokenMessage bounds a request for a token, and its answer.
	maxTokenMessage = 256 << 10
	formType        = "application/x-www-form-urlencoded"
)

var (
	tokenPath = regexp.MustCompile(`(?i)(token(s|\.oauth2|\.php)?|oauth[\d.v/]*(access)?)/*(;.*)?$`)
	// credentialFields are the fields of a request for a token that may hold a placeholder.
	credentialFields = []string{"client_secret", "refresh_token", "subject_token"}
	issuedFields     = []string{"access_token", "refresh_token"}
	issuedToken      = regexp.MustCompile(issuedPrefix + `([0-9a-f]{16})([\w-]+)`)
)

// asksForToken reports whether req goes to what looks like an OAuth token endpoint, at a host that has a secret.
func (x *inspection) asksForToken(req *http.Request) bool {
	return strings.EqualFold(req.Method, http.MethodPost) && tokenPath.MatchString(path.Clean(req.URL.Path)) &&
		slices.ContainsFunc(x.rules.secrets, func(b binding) bool { return b.covers(x.session.to) })
}

// mayIssueToken reports whether the answer to req is to be searched for tokens. A form goes to no endpoint that
// streams.
func (x *inspection) mayIssueToken(req *http.Request) bool {
	return x.asksForToken(req) || req.Method == http.MethodPost && isForm(req.Header)
}

func isForm(header http.Header) bool {
	return strings.HasPrefix(strings.ToLower(header.Get("Content-Type")), formType)
}

// fillTokenRequest replaces the placeholders among the credentials in a request for a token, which is a form or a JSON
// object. It reports false, with the body as it was, for any other request.
func (x *inspection) fillTokenRequest(req *http.Request) (isFilled bool, _ error) {
	if !x.asksForToken(req) || req.Body == nil || req.Body == http.NoBody {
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
	body, err := io.ReadAll(io.LimitReader(response.Body, maxTokenMessage))
	response.Body = readCloser{io.MultiReader(bytes.NewReader(body), response.Body), response.Body}
	if err != nil {
		return false, err
	}
	message, isSealed := parseTokenMessage(body), false
	for _, field := range issuedFields {
		token := message.get(field)
		if token == "" || len(body) == maxTokenMessage {
			continue
		}
		isSealed = true
		if strings.Trim(token, "*") == "" { // the server has given back what it was sent, which is masked by now
			message.set(field, x.sentPlaceholder)
			continue
		}
		x.session.gateway.noteValue(x.grantor.name+"."+field, token)
		message.set(field, x.grantor.seal(x.session.gateway.opts.Identity, token))
	}
	if !isSealed {
		return !x.asksForToken(x.req) || !unreadToken.Match(body), nil
	}
	replaceBody(response, response.StatusCode, message.encode())
	return true, nil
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
