package egress

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestThePolicysLimits(t *testing.T) {
	rules := func(n int) []string { return slices.Repeat([]string{"a.test"}, n) }
	for complaint, sized := range map[string]func(excess int) Policy{
		"more than 10000 rules": func(n int) Policy { return Policy{Deny: rules(maxRules + n)} },
		"more than 10000 routes": func(n int) Policy {
			return Policy{Routes: slices.Repeat([]Route{{Host: "a.test", Handler: http.NotFoundHandler()}}, maxRules+n)}
		},
		"more than 10000 rules in all the secrets": func(n int) Policy {
			return Policy{Secrets: []Secret{
				{Name: "A", For: rules(maxRules - 1), Source: Env("A")}, {Name: "B", For: rules(1 + n), Source: Env("B")},
			}}
		},
		"more than 64 secrets": func(n int) (p Policy) {
			for i := range maxSecrets + n {
				p.Secrets = append(p.Secrets, Secret{Name: fmt.Sprint("A", i)})
			}
			return p
		},
		"more than 64 headers": func(n int) Policy {
			return Policy{Secrets: []Secret{{Name: "A", Headers: rules(maxHeaders + n)}}}
		},
		"longer than 4096 bytes": func(n int) Policy {
			return Policy{Allow: []string{"a.test/" + strings.Repeat("x", maxRuleBytes-7+n)}}
		},
	} {
		require.NoError(t, sized(0).Check(), complaint)
		err := sized(1).Check()
		require.ErrorIs(t, err, ErrInvalid)
		assert.ErrorContains(t, err, complaint)
	}
}

func TestAValueMayHave16KiB(t *testing.T) {
	read := func(size int) error {
		_, err := Secret{Name: "A", Source: Func(func(context.Context) (string, error) {
			return strings.Repeat("x", size), nil
		})}.Value(t.Context())
		return err
	}
	require.NoError(t, read(maxSecret))
	assert.ErrorContains(t, read(maxSecret+1), "between 8 and 16384 bytes")
}

func TestApprovalsRunOutUntilThePolicyIsSet(t *testing.T) {
	w := newWorld(t, Policy{}, func(o *Options) { o.Approve = func(context.Context, Event) bool { return false } })
	reasonFor := func(n int) Reason {
		_, err := w.Dial(t.Context(), Destination{Host: fmt.Sprintf("h%d.test", n), Port: 22})
		var denial *Denial
		require.ErrorAs(t, err, &denial)
		return denial.Reason
	}
	for n := range maxApprovals {
		require.Equal(t, NotAllowed, reasonFor(n))
	}
	assert.Equal(t, TooManyApprovals, reasonFor(maxApprovals))
	assert.Equal(t, NotAllowed, reasonFor(0))
	require.NoError(t, w.SetPolicy(Policy{}))
	assert.Equal(t, NotAllowed, reasonFor(maxApprovals))
}

func TestHeadersAreBoundedBothWays(t *testing.T) {
	w := newWorld(t, Policy{Allow: []string{"a.test"}, InspectAll: true})
	long := strings.Repeat("x", maxHeaderBytes+8<<10)
	w.serve(func(rw http.ResponseWriter, _ *http.Request) { rw.Header().Set("Long", long) })
	assert.Equal(t, http.StatusRequestHeaderFieldsTooLarge, w.get("http://a.test", "Long", long).StatusCode)
	assert.Equal(t, http.StatusBadGateway, w.get("http://a.test").StatusCode)
}
