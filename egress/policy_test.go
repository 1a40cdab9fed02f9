package egress

import (
	"bufio"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAllows(t *testing.T) {
	p := Policy{
		Allow:  []string{"*.a.test", "db.test:5432,8000-8999", "Bücher.TEST.", "@mirrors", "any.test:*"},
		Deny:   []string{"*.private.a.test", "any.test:22"},
		Groups: map[string][]string{"mirrors": {"mirror.test"}},
	}
	for address, want := range map[string]bool{
		"x.a.test:443": true, "y.x.a.test:443": true, "X.A.TEST.:443": true, "x.a.test:80": true,
		"a.test:443": false, "xa.test:443": false, "x.a.test:8443": false, "x.a.test.evil.test:443": false,
		".a.test:443":          false,
		"x.private.a.test:443": false, "x.a.test..:443": false, "x。a。test:443": true,
		"db.test:5432": true, "db.test:8999": true, "db.test:9000": false, "db.test:443": false,
		"xn--bcher-kva.test:443": true, "BÜCHER.test:443": true, "mirror.test:443": true, "any.test:23": true,
		"any.test:22": false,
	} {
		to, err := splitAddress(address)
		require.NoError(t, err)
		assert.Equal(t, want, p.Allows(to.host, to.port), address)
		assert.False(t, Policy{}.Allows(to.host, to.port))
	}
	for _, address := range []string{"192.0.2.1", "2001:db8::1", "0x7f.1", "2130706433", "１２７.0.0.1", ""} {
		assert.False(t, Policy{AllowAll: true}.Allows(address, 443), address)
	}
}

func TestWhatCouldNeverMatchIsRefused(t *testing.T) {
	for rule, want := range map[string]string{
		"svc.*.a.test": `"*" can only begin`, "*": "AllowAll", "*a.test": `"*" can only begin`, "": "write [METHOD ]HOST",
		"https://a.test": "scheme", "192.0.2.1": "an address", "[2001:db8::1]:443": "an address",
		"a..test":  "not a host name",
		"a.test:0": "not a port", "a.test:9-8": "not a port", "a.test:https": "not a port",
		"a.test, b.test": "write [METHOD ]HOST",
		"a.test/v1*":     "can only end it", "a.test/a?b": "no query", "a.test/a/../b": "no request",
		"@nothing": "unknown or empty",
	} {
		for _, p := range []Policy{{Allow: []string{rule}}, {Deny: []string{rule}}} {
			assert.ErrorIs(t, p.Check(), ErrInvalid, rule)
			assert.ErrorContains(t, p.Check(), want, rule)
		}
	}
	for want, p := range map[string]Policy{
		"either an address or a handler": {Routes: []Route{{Host: "a.test"}}},
		"ADDR:PORT":                      {Routes: []Route{{Host: "a.test", Address: "127.0.0.1"}}},
		"no source":                      {Secrets: []Secret{{Name: "KEY", For: []string{"a.test"}}}},
		"that of a variable":             {Secrets: []Secret{{Name: "A=B"}}},
		"given twice":                    {Secrets: []Secret{{Name: "KEY"}, {Name: "KEY"}}},
		"not a header that can":          {Secrets: []Secret{{Name: "KEY", Headers: []string{"host"}}}},
	} {
		assert.ErrorContains(t, p.Check(), want)
	}
}

// The model works on labels, where the matcher works on text.
func TestTheMatcherAgreesWithAModel(t *testing.T) {
	type pattern struct {
		labels []string
		below  bool
		port   int
	}
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		labels := func() (list []string) {
			for range random.IntN(3) {
				list = append(list, []string{"a", "b", "ab"}[random.IntN(3)])
			}
			return append(list, "test")
		}
		spell := func(labels []string) string {
			return []func(string) string{strings.ToLower,
				strings.ToUpper}[random.IntN(2)](strings.Join(labels, ".")) + "."[:random.IntN(2)]
		}
		rules := func() (texts []string, patterns []pattern) {
			for range random.IntN(4) {
				p := pattern{labels(), random.IntN(2) == 0, 1 + random.IntN(2)}
				texts, patterns = append(texts, map[bool]string{true: "*."}[p.below]+spell(p.labels)+":"+strconv.Itoa(p.port)),
					append(patterns, p)
			}
			return texts, patterns
		}
		allow, allowed := rules()
		deny, denied := rules()
		for range 20 {
			host, port := labels(), 1+random.IntN(2)
			covers := func(p pattern) bool {
				extra := len(host) - len(p.labels)
				return p.port == port && extra >= 0 && extra > 0 == p.below && slices.Equal(host[extra:], p.labels)
			}
			want := slices.ContainsFunc(allowed, covers) && !slices.ContainsFunc(denied, covers)
			require.Equal(t, want, Policy{Allow: allow, Deny: deny}.Allows(spell(host), port), "%v %d in %v less %v", host, port,
				allow, deny)
		}
	}
}

func TestMethodsAndPaths(t *testing.T) {
	rules, err := Policy{
		Allow: []string{"get,HEAD api.test/repos/*", "POST api.test/login"},
		Deny:  []string{"api.test/repos/private/*", "api.test/repos/key"},
	}.compile()
	require.NoError(t, err)
	for request, want := range map[string]bool{
		"GET /repos": true, "GET /repos/a/b?x=../y": true, "HEAD /repos/@scope%2Fname": true, "POST /login": true,
		"POST /repos/a": false, "GET /repository": false, "POST /login/more": false, "GET /Repos/a": false,
		"GET /repos/../admin": false, "GET /repos/%2e%2e/admin": false, "GET /repos/%252e%252e/admin": false,
		"GET /repos/..;/admin": false,
		"GET /repos/private":   false, "GET /repos/PRIVATE/a": false, "GET /repos//private/a": false,
		"GET /repos/%70rivate/a": false,
		"GET /repos%2Fa/b":       false, "GET /repos/private%2fa": false,
		"GET /repos/key/": false, "GET /repos/keys": true,
	} {
		method, target, _ := strings.Cut(request, " ")
		assert.Equal(t, want, rules.permits(endpoint{"api.test", 443}, httptest.NewRequest(method, target, nil)), request)
	}
	overridden := httptest.NewRequest(http.MethodGet, "/repos/a", nil)
	overridden.Header.Set("X-HTTP-Method-Override", "DELETE")
	assert.False(t, rules.permits(endpoint{"api.test", 443}, overridden))
}

func FuzzNormalize(f *testing.F) {
	f.Add("Bücher.test.")
	f.Fuzz(func(t *testing.T, host string) {
		if once, err := normalize(host); err == nil {
			twice, err := normalize(once)
			require.True(t, err != nil || once == twice)
			require.Regexp(t, `^[a-z0-9_.-]+$`, once)
		}
	})
}

func FuzzSniff(f *testing.F) {
	for _, seed := range []string{
		"GET / HTTP/1.1\r\n", "\r\nPRI * HTTP/2.0", "SSH-2.0-x\r\n", "GET key\r\n", "\x16\x03\x01",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, start string) {
		r := bufio.NewReader(iotest.OneByteReader(strings.NewReader(start)))
		if sniff(r) == httpProtocol {
			require.Equal(t, httpProtocol, sniff(bufio.NewReader(strings.NewReader(start))))
		}
		rest, _ := r.ReadString(0)
		require.True(t, strings.HasPrefix(start, rest), "nothing is consumed")
	})
}
