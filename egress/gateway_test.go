package egress

import (
	"bufio"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/sys/relay"
)

func allow(rules ...string) Policy { return Policy{Allow: rules} }

func TestADeniedNameIsNeverLookedUp(t *testing.T) {
	w := newWorld(t, Policy{})
	w.requireDenied(w.get("http://denied.test"), NotAllowed)
	w.requireDenied(w.get("https://denied.test"), NotAllowed)
	for _, address := range []string{"denied.test:22", publicAddress + ":443"} {
		_, err := w.DialContext(t.Context(), "tcp", address)
		assert.ErrorIs(t, err, ErrDenied)
	}
	assert.Empty(t, w.lookups)
	assert.Empty(t, w.dialed)
	assert.Equal(t, Event{
		Time: w.seen(Denied)[0].Time, Sandbox: "box", Kind: Denied, Host: "denied.test", Port: 80, Reason: NotAllowed,
	}, w.seen(Denied)[0])
}

func TestTLSIsOpenedOnlyWhereItMustBe(t *testing.T) {
	policy := allow("plain.test", "keyed.test", "GET ruled.test/ok")
	policy.Secrets = []Secret{{Name: "KEY", For: []string{"keyed.test"}, Source: Env("UNSET")}}
	w := newWorld(t, policy)
	w.serve(hello)
	for host, want := range map[string]bool{"plain.test": false, "keyed.test": true, "ruled.test": true} {
		got := w.get("https://" + host + "/ok")
		assert.Equal(t, "hello from "+host, got.text)
		assert.Equal(t, want, w.wasIntercepted(got), host)
	}
	w.requireDenied(w.get("https://ruled.test/other"), RequestNotAllowed)
	w.requireDenied(w.get("http://ruled.test/other"), RequestNotAllowed)

	policy.InspectAll = true
	require.NoError(t, w.SetPolicy(policy))
	assert.True(t, w.wasIntercepted(w.get("https://plain.test")))
}

func TestOnlyPublicAddressesAreDialed(t *testing.T) {
	w := newWorld(t, Policy{AllowAll: true})
	for _, address := range []string{
		"127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1", "169.254.169.254", "168.63.129.16",
		"192.0.0.192", "0.0.0.0",
		"224.0.0.1", "255.255.255.255", "198.18.0.1", ownAddress, "::1", "::", "fe80::1%eth0", "fd00:ec2::254", "fc00::1",
		"ff02::1",
		"::ffff:127.0.0.1", "::ffff:169.254.169.254", "::ffff:" + ownAddress, "::127.0.0.1",
		"64:ff9b::a9fe:a9fe", "64:ff9b::7f00:1", "64:ff9b::" + ownAddress, "64:ff9b:1::1", "2002:7f00:1::", "2001::1",
	} {
		w.answers["a.test."] = [][]string{{address}, {address}}
		_, err := w.DialContext(t.Context(), "tcp", "a.test:22")
		assert.ErrorContains(t, err, "not public", address)
		w.requireDenied(w.get("https://a.test"), NotPublic)
	}
	assert.Empty(t, w.dialed)
}

func TestTheAddressThatWasCheckedIsDialed(t *testing.T) {
	w := newWorld(t, allow("a.test"))
	w.serve(hello)
	w.answers["a.test."] = [][]string{{"10.0.0.1", publicAddress}, {"127.0.0.1"}}
	assert.Equal(t, http.StatusOK, w.get("https://a.test").StatusCode)
	assert.Len(t, w.lookups, 1)
	w.requireDenied(w.get("https://a.test"), NotPublic)
	assert.Equal(t, []string{publicAddress + ":443"}, w.dialed)
}

func TestAStalledFamilyIsPassedOver(t *testing.T) {
	w := newWorld(t, allow("dual.test"))
	w.serve(hello)
	w.answers["dual.test."] = [][]string{{stalling, stalling + "1", stalling + "2", publicAddress}}
	assert.Equal(t, http.StatusOK, w.get("https://dual.test").StatusCode)
	assert.Equal(t, publicAddress+":443", w.dialed[1])
}

func TestRoutes(t *testing.T) {
	policy := allow("mirror.test", "named.test", "tools.test")
	policy.Routes = []Route{
		{Host: "mirror.test:80", Address: "10.0.0.5:8080"}, {Host: "unlisted.test:80", Address: "10.0.0.5:8080"},
		{Host: "named.test:80", Address: "inside.test:8080"},
		{Host: "tools.test:80,443", Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.WriteString(w, Caller(r.Context())+" asked for "+r.URL.Path)
		})},
	}
	w, mirror := newWorld(t, policy), httptest.NewServer(http.HandlerFunc(hello))
	defer mirror.Close()
	w.place("10.0.0.5:8080", mirror.Listener)
	w.answers["inside.test"] = [][]string{{"169.254.169.254"}}

	assert.Equal(t, "hello from mirror.test", w.get("http://mirror.test").text)
	w.requireDenied(w.get("http://unlisted.test"), NotAllowed)
	w.requireDenied(w.get("http://named.test"), NotPublic)
	for _, scheme := range []string{"http", "https"} {
		assert.Equal(t, "box asked for /tool", w.get(scheme+"://tools.test/tool").text)
	}
	assert.Equal(t, []string{"10.0.0.5:8080"}, w.dialed)

	for _, address := range []string{
		"169.254.169.254:80", "[::ffff:169.254.1.1]:80", "[64:ff9b::a9fe:a9fe]:80", "[fd00:ec2::254]:80",
		"100.100.100.200:80",
	} {
		assert.ErrorContains(t, Policy{Routes: []Route{{Host: "a.test", Address: address}}}.Check(), "can never lead",
			address)
	}
}

func TestTheNamesMustAgree(t *testing.T) {
	w := newWorld(t, allow("a.test:*", "GET ruled.test/*"))
	var reached atomic.Int32
	w.serve(func(http.ResponseWriter, *http.Request) { reached.Add(1) })
	w.servers[publicAddress+":8080"], w.servers[publicAddress+":8443"] = w.servers[publicAddress+":80"],
		w.servers[publicAddress+":443"]
	for _, url := range []string{"http://a.test", "http://a.test:8080", "https://ruled.test"} {
		client := w.client(false)
		require.Equal(t, http.StatusOK, w.send(client, w.request(http.MethodGet, url, nil)).StatusCode)
		w.requireDenied(w.send(client, w.request(http.MethodGet, url, nil, "Host", "other.test")), NameMismatch)
	}
	assert.EqualValues(t, 3, reached.Load())

	for _, address := range []string{"a.test:443", "a.test:8443", "ruled.test:443"} {
		for name, agrees := range map[string]bool{
			"other.test": false, "": false, strings.ToUpper(strings.Split(address, ":")[0]): true,
		} {
			conn, err := w.DialContext(t.Context(), "tcp", address)
			require.NoError(t, err)
			err = tls.Client(conn, &tls.Config{ServerName: name, InsecureSkipVerify: true}).HandshakeContext(t.Context())
			assert.Equal(t, agrees, err == nil, "%q at %s: %v", name, address, err)
			conn.Close()
		}
	}
}

// echo greets first, as a mail or database server does.
func (w *world) echo(port string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(w, err)
	w.Cleanup(func() { listener.Close() })
	w.place(publicAddress+":"+port, listener)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, io.MultiReader(strings.NewReader("ready\n"), conn, strings.NewReader("bye")))
			}()
		}
	}()
}

func (w *world) greeted(address string) net.Conn {
	conn, err := w.DialContext(w.Context(), "tcp", address)
	require.NoError(w, err)
	w.Cleanup(func() { conn.Close() })
	greeting, err := bufio.NewReader(conn).ReadString('\n')
	require.NoError(w, err)
	require.Equal(w, "ready\n", greeting)
	return conn
}

func (w *world) finish(conn net.Conn, text string) string {
	_, _ = io.WriteString(conn, text) // it may have been cut off
	_ = relay.CloseWrite(conn)
	rest, _ := io.ReadAll(conn)
	return string(rest)
}

func TestAnyProtocolIsCarriedUntilItIsRevoked(t *testing.T) {
	w := newWorld(t, allow("kept.test:6379", "revoked.test:6379"))
	w.echo("6379")
	kept, revoked := w.greeted("kept.test:6379"), w.greeted("revoked.test:6379")
	require.NoError(t, w.SetPolicy(allow("kept.test:6379")))
	w.awaitDenial(Revoked)
	assert.Empty(t, w.finish(revoked, "x"))
	assert.Equal(t, "GET key\r\nbye", w.finish(kept, "GET key\r\n"))

	require.NoError(t, w.Close())
	assert.Contains(t, w.seen(Connection), Event{
		Time: w.seen(Connection)[1].Time, Sandbox: "box", Kind: Connection, Host: "kept.test", Port: 6379, Sent: 9,
		Received: 18,
	})
}

func TestLimits(t *testing.T) {
	w := newWorld(t, Policy{Allow: []string{"a.test:7,443"}, MaxConnections: 2, MaxBytes: 10_000})
	w.echo("7")
	first, _ := w.greeted("a.test:7"), w.greeted("a.test:7")
	_, err := w.DialContext(t.Context(), "tcp", "a.test:7")
	assert.ErrorContains(t, err, "too many connections")

	assert.Less(t, len(w.finish(first, strings.Repeat("x", 20_000))), 10_000)
	w.awaitDenial(TooManyBytes)
	require.NoError(t, w.SetPolicy(Policy{Allow: []string{"a.test"}, MaxBytes: 10_000}))
	assert.Contains(t, w.get("https://a.test").text, "limit on traffic")
}

func TestApproval(t *testing.T) {
	var asked []string
	w := newWorld(t, Policy{Deny: []string{"never.test", "DELETE yes.test"}}, func(o *Options) {
		o.Approve = func(_ context.Context, e Event) bool {
			asked = append(asked, e.Sandbox+" "+e.Host)
			return e.Host == "yes.test"
		}
	})
	w.serve(hello)
	for range 2 {
		assert.Equal(t, http.StatusOK, w.get("https://yes.test").StatusCode)
		w.requireDenied(w.get("https://no.test"), NotAllowed)
		w.requireDenied(w.get("https://never.test"), NotAllowed)
	}
	w.requireDenied(w.send(w.client(true), w.request(http.MethodDelete, "https://yes.test", nil)), RequestNotAllowed)
	assert.Equal(t, []string{"box yes.test", "box no.test"}, asked)
}

func TestAnUpstreamProxy(t *testing.T) {
	for want, resolves := range map[string]bool{publicAddress + ":443": false, "a.test:443": true} {
		w := newWorld(t, allow("a.test"), func(o *Options) {
			o.Proxy, o.ProxyResolves = &url.URL{
				Scheme: "http", Host: "proxy.test:3128", User: url.UserPassword("user", "dummy"),
			}, resolves
		})
		w.serve(hello)
		proxy := httptest.NewServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
			assert.Equal(t, []string{http.MethodConnect, want, "Basic dXNlcjpkdW1teQ=="}, []string{
				r.Method, r.Host, r.Header.Get("Proxy-Authorization"),
			})
			upstream, err := net.Dial("tcp", w.servers[publicAddress+":443"])
			assert.NoError(t, err)
			conn, _, err := http.NewResponseController(rw).Hijack()
			assert.NoError(t, err)
			_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
			relay.Join(conn, upstream)
		}))
		t.Cleanup(proxy.Close)
		w.place("proxy.test:3128", proxy.Listener)
		assert.Equal(t, "hello from a.test", w.get("https://a.test").text)
		assert.Equal(t, []string{"proxy.test:3128"}, w.dialed)
	}
}

func TestAnIdentitySurvivesBeingStored(t *testing.T) {
	first, err := NewIdentity()
	require.NoError(t, err)
	stored, err := first.MarshalBinary()
	require.NoError(t, err)
	again := new(Identity)
	require.NoError(t, again.UnmarshalBinary(stored))
	assert.Equal(t, first.Placeholder("KEY"), again.Placeholder("KEY"))
	assert.NotEqual(t, first.Placeholder("KEY"), again.Placeholder("OTHER"))
	leaf, err := again.leaf("a.test")
	require.NoError(t, err)
	assert.NoError(t, leaf.Leaf.CheckSignatureFrom(first.root))
	assert.Error(t, again.UnmarshalBinary(stored[:len(stored)/2]))
}
