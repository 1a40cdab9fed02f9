package egress

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// raw sends a request to api.test just as it is written.
func (w *world) raw(line string, header ...string) (net.Conn, *bufio.Reader) {
	plain, err := w.DialContext(w.Context(), "tcp", "api.test:443")
	require.NoError(w, err)
	w.Cleanup(func() { plain.Close() })
	conn := tls.Client(plain, &tls.Config{ServerName: "api.test", RootCAs: pool(w.T, w.Identity())})
	_, err = fmt.Fprintf(conn, "%s HTTP/1.1\r\n%s\r\n\r\n", line, strings.Join(append(header, "Host: api.test"), "\r\n"))
	require.NoError(w, err)
	return conn, bufio.NewReader(conn)
}

func TestWhatGoesOutIsWhatWasChecked(t *testing.T) {
	w, key := newKeyedWorld(t)
	got := make(chan []string, 1)
	w.serve(func(_ http.ResponseWriter, r *http.Request) {
		got <- []string{r.Host, r.Header.Get("Upgrade"), r.Header.Get("Range")}
	}, "http/1.1")
	w.raw("GET https://\uff41pi.test/", "Authorization: "+key, "Range: bytes=0-7")
	assert.Equal(t, []string{"api.test", "", "bytes=0-263"}, <-got)
	w.raw("GET /", "Connection: Upgrade", "Upgrade: h2c")
	assert.Equal(t, []string{"api.test", "", ""}, <-got)
}

func TestAStreamEndsWithItsPermission(t *testing.T) {
	narrower, unbound := keyedPolicy(), keyedPolicy()
	narrower.Allow, unbound.Secrets = []string{"GET api.test/other"}, unbound.Secrets[1:]
	for _, next := range []Policy{narrower, unbound} {
		w, key := newKeyedWorld(t)
		w.serve(func(rw http.ResponseWriter, r *http.Request) {
			_ = http.NewResponseController(rw).Flush()
			<-r.Context().Done()
		})
		_, r := w.raw("GET /events", "Authorization: "+key)
		_, err := r.ReadString('\n')
		require.NoError(t, err)
		require.NoError(t, w.SetPolicy(keyedPolicy()))
		require.Empty(t, w.seen(Denied))
		require.NoError(t, w.SetPolicy(next))
		w.awaitDenial(Revoked)
	}
}

func TestARequestThatIsAbandonedIsReported(t *testing.T) {
	w, key := newKeyedWorld(t)
	arrived := make(chan struct{})
	w.serve(func(_ http.ResponseWriter, r *http.Request) {
		close(arrived)
		<-r.Context().Done()
	})
	conn, _ := w.raw("DELETE /thing", "Authorization: "+key)
	<-arrived
	conn.Close()
	require.Eventually(t, func() bool { return len(w.seen(Failed)) > 0 }, time.Minute, time.Millisecond)
	event := w.seen(Failed)[0]
	assert.Equal(t, []string{"DELETE", "/thing", "KEY"}, append([]string{event.Method, event.Path}, event.Secrets...))
}

func TestDialsThatOutliveTheirRequestsAreBounded(t *testing.T) {
	stalled := make(chan struct{})
	w := newWorld(t, Policy{Allow: []string{"api.test"}, InspectAll: true, MaxConnections: 2}, func(o *Options) {
		o.Dial = func(context.Context, string, string) (net.Conn, error) {
			<-stalled
			return nil, io.EOF
		}
	})
	defer close(stalled)
	for i := range int64(2 + spareUpstream) {
		conn, _ := w.raw("GET /")
		require.Eventually(t, func() bool { return w.upstreamConns.Load() > i }, time.Minute, time.Millisecond)
		conn.Close()
		require.Eventually(t, func() bool { return len(w.seen(Connection)) > int(i) }, time.Minute, time.Millisecond)
	}
	w.requireDenied(w.get("https://api.test"), TooManyConnections)
}

func TestAResetBeforeTheGreetingReachesTheGuest(t *testing.T) {
	w := newWorld(t, allow("db.test:3306"))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	w.place(publicAddress+":3306", listener)
	conn, err := w.DialContext(t.Context(), "tcp", "db.test:3306")
	require.NoError(t, err)
	defer conn.Close()
	server, err := listener.Accept()
	require.NoError(t, err)
	require.NoError(t, server.(*net.TCPConn).SetLinger(0))
	require.NoError(t, server.Close())
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(time.Minute)))
	_, err = conn.Read(make([]byte, 1))
	assert.ErrorIs(t, err, io.EOF)
}

func TestAResponseMayEndBeforeItsRequest(t *testing.T) {
	for _, keyed := range []bool{false, true} {
		w, key := newKeyedWorld(t)
		if !keyed {
			key = "none"
		}
		w.serve(func(rw http.ResponseWriter, _ *http.Request) {
			_ = http.NewResponseController(rw).Flush() // so that only the end of the stream ends the body
			fmt.Fprint(rw, "enough")
		})
		for _, http2 := range []bool{false, true} {
			body, feed := io.Pipe()
			go fmt.Fprintln(feed, "the start")
			assert.Equal(t, "enough",
				w.send(w.client(http2), w.request(http.MethodPost, "https://api.test", body, "Authorization", key)).text)
			feed.Close()
		}
	}
}
