package egress

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A teller is a protocol for a host. It answers each line with the value of the first broker.
type teller string

func (p teller) Bind() (Binding, error) {
	return Binding{URL: "tell://" + string(p), Host: string(p), Conn: p}, nil
}

func (teller) ServeConn(ctx context.Context, c *Conn) error {
	for lines := bufio.NewScanner(c); lines.Scan(); {
		var value string
		if brokers := c.Brokers(); len(brokers) > 0 {
			value, _ = brokers[0].Value(ctx)
		}
		fmt.Fprintln(c, value)
	}
	return nil
}

type otherTeller struct{ teller }

const tellerHost = "cache.test:11211"

func tellerPolicy(source Source) Policy {
	return Policy{Allow: []string{tellerHost}, Brokers: []Broker{{Name: "KEY", Source: source, Protocol: teller(tellerHost)}}}
}

func TestAConnectionLosesWhatThePolicyTakesAway(t *testing.T) {
	t.Setenv("FIRST", "first-value")
	t.Setenv("SECOND", "second-value")
	fixed := func(value string) Func { return func(context.Context) (string, error) { return value, nil } }
	hooked := Policy{Allow: []string{tellerHost}, Routes: []Route{{Host: tellerHost, Conn: teller("")}}}
	narrowed := tellerPolicy(Env("FIRST"))
	narrowed.Allow = []string{"git-fetch " + tellerHost + "/team/*"}
	for name, c := range map[string]struct {
		before, after Policy
		want          string
	}{
		"nothing":     {tellerPolicy(Env("FIRST")), tellerPolicy(Env("FIRST")), "first-value\n"},
		"a variable":  {tellerPolicy(Env("FIRST")), tellerPolicy(Env("SECOND")), ""},
		"a function":  {tellerPolicy(fixed("first-value")), tellerPolicy(fixed("second-value")), "second-value\n"},
		"a hook":      {hooked, tellerPolicy(Env("FIRST")), ""},
		"most of all": {tellerPolicy(Env("FIRST")), narrowed, ""},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, c.before)
			conn, err := w.DialContext(t.Context(), "tcp", tellerHost)
			require.NoError(t, err)
			defer conn.Close()
			require.NoError(t, w.SetPolicy(c.after))
			if c.want == "" {
				w.Gateway.mu.Lock()
				for s := range w.sessions {
					assert.Error(t, s.lifetime.Err())
				}
				w.Gateway.mu.Unlock()
				return
			}
			_, _ = io.WriteString(conn, "\n")
			got, _ := bufio.NewReader(conn).ReadString('\n')
			assert.Equal(t, c.want, got)
		})
	}

	_, err := newWorld(t, narrowed).DialContext(t.Context(), "tcp", tellerHost)
	assert.ErrorIs(t, err, ErrDenied, "a handler's connection cannot be held to methods and paths")
}

func TestAnEndpointHasBrokersOfOneProtocol(t *testing.T) {
	check := func(a, b Protocol) error {
		return Policy{Brokers: []Broker{{Name: "A", Protocol: a}, {Name: "B", Protocol: b}}}.Check()
	}
	assert.Error(t, check(teller("a.test:1,2"), otherTeller{"*.test:2,3"}))
	assert.NoError(t, check(teller("a.test:1,2"), otherTeller{"*.test:3"}))
	assert.NoError(t, check(teller("a.test:1"), new(teller("a.test:1"))))
}

func TestAGitPresetStaysUnderACeiling(t *testing.T) {
	under := func(rule, ceiling string) error {
		_, err := Policy{Allow: []string{rule}}.Under(Policy{Allow: []string{ceiling}})
		return err
	}
	assert.Error(t, under("git-push git.test/team/a", "git.test/team/a"))
	assert.NoError(t, under("git-push git.test/team/a", "git.test/team/*"))
	assert.NoError(t, under("git-push git.test/team/a", "git-fetch,git-push git.test/team/a"))

	w := newWorld(t, Policy{Allow: []string{"git-fetch git.test/team/*"}})
	w.serve(hello)
	w.requireDenied(w.get("https://git.test/team.git/info/refs?service=git-upload-pack"), RequestNotAllowed)
}
