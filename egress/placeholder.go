package egress

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"
)

const (
	placeholderPrefix = "sandbox_placeholder_"
	// markLength is how many digits every form of a secret's placeholder shares. The gateway looks for those.
	markLength = 16
)

// A shape is the public form of an issuer's tokens, which some clients check. In a pattern, {N} stands for N
// hexadecimal digits.
type shape struct{ prefix, pattern string }

// shapes has a longer prefix before any shorter one that it starts with.
var shapes = []shape{
	{"ghp_", "{36}"}, {"gho_", "{36}"}, {"ghu_", "{36}"}, {"ghs_", "{36}"}, {"ghr_", "{76}"},
	{"github_pat_", "{22}_{59}"}, {"glpat-", "{20}"}, {"glrt-", "{20}"}, {"gldt-", "{20}"},
	{"sk-ant-api03-", "{93}AA"}, {"sk-ant-oat01-", "{93}AA"}, {"sk-ant-admin01-", "{93}AA"}, {"sk-ant-", "{95}"},
	{"sk-proj-", "{156}"}, {"sk-svcacct-", "{156}"}, {"sk-admin-", "{124}"}, {"sk-or-v1-", "{64}"}, {"sk-", "{48}"},
	{"hf_", "{34}"}, {"gsk_", "{52}"}, {"xai-", "{80}"}, {"r8_", "{37}"}, {"pplx-", "{48}"}, {"e2b_", "{40}"},
	{"AIza", "{35}"}, {"ya29.", "{128}"}, {"GOCSPX-", "{28}"}, {"dop_v1_", "{64}"}, {"hvs.", "{96}"},
	{"npm_", "{36}"}, {"pypi-", "{176}"}, {"dckr_pat_", "{27}"}, {"rubygems_", "{48}"},
	{"xoxb-", "1000000000000-1000000000000-{24}"}, {"xoxp-", "1000000000000-1000000000000-1000000000000-{32}"},
	{"xapp-", "1-A1000000000-1000000000000-{64}"}, {"shpat_", "{32}"}, {"SG.", "{22}.{43}"},
	{"sk_live_", "{24}"}, {"sk_test_", "{24}"}, {"rk_live_", "{24}"}, {"rk_test_", "{24}"},
	// A JSON web token that a client can decode, and that has no claims.
	{"eyJ", base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"HS256","typ":"JWT"}`))[3:] + ".e30.{44}"},
}

// Derive returns 32 bytes that depend only on the identity and on purpose, for a broker's keys and placeholders.
func (id *Identity) Derive(purpose string) []byte {
	return id.mac("\x00" + purpose) // no secret's name starts so
}

func (id *Identity) mac(text string) []byte {
	mac := hmac.New(sha256.New, id.seed)
	mac.Write([]byte(text))
	return mac.Sum(nil)
}

// Placeholder is what the guest holds in place of the secret of that name, unless its value has a well-known form.
func (id *Identity) Placeholder(name string) string {
	return fmt.Sprintf("%s%.16x", placeholderPrefix, id.mac(name))
}

// PlaceholderFor is like Placeholder, but keeps the public prefix of a well-known kind of token, such as "ghp_", and
// has that kind's usual length. It takes nothing else from value. A gateway accepts every form for a secret.
func (id *Identity) PlaceholderFor(name, value string) string {
	for _, s := range shapes {
		if strings.HasPrefix(value, s.prefix) && len(value) >= len(s.prefix)+markLength {
			return s.fill(id.mac(name))
		}
	}
	return id.Placeholder(name)
}

// fill returns a token of the shape. Each run of digits starts with the mark.
func (s shape) fill(mac []byte) string {
	digits := strings.Repeat(hex.EncodeToString(mac), 3)
	var token strings.Builder
	token.WriteString(s.prefix)
	for part := range strings.SplitSeq(s.pattern, "}") {
		literal, count, _ := strings.Cut(part, "{")
		n, _ := strconv.Atoi(count) // the last part has none
		token.WriteString(literal)
		token.WriteString(digits[:n])
	}
	return token.String()
}

// mark returns the digits that are in every placeholder of a secret.
func (id *Identity) mark(name string) string { return hex.EncodeToString(id.mac(name))[:markLength] }

// findPlaceholder returns the longest of a secret's placeholders that text holds, or "".
func (id *Identity) findPlaceholder(name, text string) (found string) {
	if plain := id.Placeholder(name); strings.Contains(text, plain) {
		return plain
	}
	mac := id.mac(name)
	for _, s := range shapes {
		if !strings.Contains(text, s.prefix) {
			continue
		}
		if form := s.fill(mac); strings.Contains(text, form) && len(form) > len(found) {
			found = form
		}
	}
	return found
}
