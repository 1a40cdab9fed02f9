package egress

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// askedNames is a resolver that notes each name.
type askedNames []string

func (*askedNames) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	return nil, nil
}

func (a *askedNames) LookupSRV(_ context.Context, _, _, name string) (string, []*net.SRV, error) {
	*a = append(*a, name)
	return name, []*net.SRV{{Target: "node.test."}}, nil
}

func (a *askedNames) LookupTXT(_ context.Context, name string) ([]string, error) {
	*a = append(*a, name)
	return nil, &net.DNSError{Err: "refused", Server: "10.0.0.53:53", IsNotFound: name == "empty.wild.test."}
}

func TestOnlyAllowedNamesAreLookedUp(t *testing.T) {
	asked := new(askedNames)
	policy := Policy{Allow: []string{"db.test:27017", "*.wild.test"}, Deny: []string{"no.wild.test", "*.closed.wild.test"}}
	g, err := New(policy, Options{Resolver: asked, Decide: func(_ context.Context, e Event) (func(Event), error) {
		if e.Host == "refused.wild.test" {
			return nil, errors.New("no")
		}
		return nil, nil
	}})
	require.NoError(t, err)
	defer g.Close()

	for _, name := range []string{
		"_a._tcp.other.test", "data.db.test", "_a._b._tcp.db.test", "_sixteen-letters1._tcp.db.test", "_a._data.db.test",
		"_a._tcp.no.wild.test", "_a._tcp.closed.wild.test", "refused.wild.test", "10.0.0.1", "",
	} {
		_, srvErr := g.LookupSRV(t.Context(), name)
		assert.ErrorIs(t, srvErr, ErrDenied, name)
	}
	_, err = g.LookupTXT(t.Context(), "_a._tcp.db.test")
	assert.EqualError(t, err, "egress to _a._tcp.db.test denied: the egress policy does not allow it")
	assert.Empty(t, *asked)

	services, err := g.LookupSRV(t.Context(), "_MongoDB._tcp.DB.test.")
	require.NoError(t, err)
	assert.Equal(t, "node.test.", services[0].Target)
	_, err = g.LookupTXT(t.Context(), "empty.wild.test")
	assert.NoError(t, err)
	_, err = g.LookupTXT(t.Context(), "db.test")
	assert.EqualError(t, err, "db.test does not resolve", "the host's name server is not named")
	assert.Equal(t, &askedNames{"_mongodb._tcp.db.test.", "empty.wild.test.", "db.test."}, asked)

	require.NoError(t, g.SetPolicy(Policy{
		AllowAll: true, Allow: []string{"*.routed.test"}, Routes: []Route{{Host: "*.routed.test", Address: "127.0.0.1:1"}},
	}))
	_, err = g.LookupTXT(t.Context(), "db.test")
	assert.ErrorIs(t, err, ErrDenied, "the resolver may know private names")
	_, err = g.LookupTXT(t.Context(), "data.routed.test")
	assert.NoError(t, err)
	assert.Len(t, *asked, 3)
}
