package egress

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestUnder(t *testing.T) {
	key := Secret{Name: "KEY", For: []string{"api.a.test"}, Source: Env("KEY")}
	with := func(change func(*Secret)) Policy {
		changed := key
		change(&changed)
		return Policy{Secrets: []Secret{changed}}
	}
	ceiling := Policy{
		Allow: []string{"*.a.test", "GET b.test/pub/*"}, Deny: []string{"@banned"},
		Groups: map[string][]string{"banned": {"bad.a.test"}},
		Routes: []Route{{Host: "m.a.test", Address: "10.0.0.5:443"}}, Secrets: []Secret{key}, MaxBytes: 100,
	}
	for _, p := range []Policy{
		{}, allow("x.a.test:443", "*.y.a.test", "*.a.test", "GET b.test/pub/file", "GET b.test/pub/dir/*"),
		{Routes: ceiling.Routes},
		with(func(s *Secret) {
			s.Name, s.For, s.Headers = "OTHER", []string{"POST api.a.test/v1/*"}, []string{"x-api-key"}
		}),
	} {
		narrowed, err := p.Under(ceiling)
		require.NoError(t, err, "%+v", p)
		assert.EqualValues(t, 100, narrowed.MaxBytes)
		assert.Equal(t, ceiling.Routes[0], narrowed.Routes[0])
	}
	for _, p := range []Policy{
		{AllowAll: true}, allow("a.test"), allow("*.test"), allow("x.a.test:22"), allow("b.test/pub/*"),
		allow("GET b.test"), allow("GET b.test/public"),
		{Routes: []Route{{Host: "m.a.test", Address: "10.0.0.6:443"}}},
		{Routes: []Route{{Host: "x.a.test", Address: "10.0.0.5:443"}}},
		with(func(s *Secret) { s.Source = Env("OTHER") }), with(func(s *Secret) { s.Source = File("KEY") }),
		with(func(s *Secret) { s.For = []string{"x.a.test"} }), with(func(s *Secret) { s.Headers = []string{"User-Agent"} }),
	} {
		_, err := p.Under(ceiling)
		assert.Error(t, err, "%+v", p)
	}
	narrowed, err := Policy{
		Allow: []string{"*.a.test"}, Groups: map[string][]string{"banned": {"other.test"}},
	}.Under(ceiling)
	require.NoError(t, err)
	assert.False(t, narrowed.Allows("bad.a.test", 443))
}
