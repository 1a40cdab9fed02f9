package e2b_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/server/e2b"
)

func TestAShutdownAmidHTTP2Requests(t *testing.T) {
	f := newFixture(t, nil)
	for range 30 {
		web := httptest.NewUnstartedServer(f.server)
		web.EnableHTTP2, web.Config.ErrorLog = true, log.New(io.Discard, "", 0)
		web.StartTLS()
		answered := make(chan struct{})
		noteAnswer := sync.OnceFunc(func() { close(answered) })
		var clients sync.WaitGroup
		for range 8 {
			clients.Go(func() {
				r := f.request("GET /volumes", nil, "X-Api-Key", aliceKey)
				r.URL.Scheme, r.URL.Host = "https", web.Listener.Addr().String()
				for isUp := true; isUp; noteAnswer() {
					response, err := web.Client().Do(r)
					isUp = err == nil && response.StatusCode != http.StatusServiceUnavailable
					if err == nil {
						assert.Equal(t, 2, response.ProtoMajor)
						response.Body.Close()
					}
				}
			})
		}
		<-answered
		f.stop()
		clients.Wait()
		web.Close()
		f.start()
	}
}

// send leaves the connection to the test, which need not finish the request or read the answer.
func (f *fixture) send(request string) net.Conn {
	conn, err := new(net.Dialer).DialContext(f.Context(), "tcp", f.web.Listener.Addr().String())
	require.NoError(f, err)
	f.Cleanup(func() { conn.Close() })
	require.NoError(f, conn.SetDeadline(time.Now().Add(time.Minute)))
	_, err = io.WriteString(conn, request)
	require.NoError(f, err)
	return conn
}

func TestAClientThatStallsIsDropped(t *testing.T) {
	e2b.ShortenTimeouts(t)
	f := newFixture(t, func(o *e2b.Options) { o.Limits.Requests = 1 })
	for _, path := range []string{"/sandboxes", "/files", "//unclean"} {
		text, err := io.ReadAll(f.send("POST " + path + " HTTP/1.1\r\nHost: a\r\nContent-Length: 10\r\n\r\n"))
		require.NoError(t, err)
		assert.Regexp(t, `^HTTP/1.1 (401|30.)`, string(text))
	}

	b := f.create(aliceKey, "")
	sb := f.only("a")
	require.NoError(t, sb.Files().Write(t.Context(), "/large", bytes.NewReader(make([]byte, 32<<20)), 0))
	for status := ""; status != "HTTP/1.1 200"; time.Sleep(100 * time.Millisecond) {
		start := make([]byte, 12)
		_,
			err := io.ReadFull(f.send(
			fmt.Sprintf("GET /files?path=/large HTTP/1.1\r\nHost: a\r\nE2b-Sandbox-Id: %s\r\nX-Access-Token: %s\r\n\r\n", b.ID,
				b.Access)), start)
		require.NoError(t, err)
		status = string(start)
	}
	assert.Eventually(t, func() bool {
		return b.call("GET /health", "").status == http.StatusNoContent
	}, time.Minute, 100*time.Millisecond,
		"the one request that may be in progress has ended")
}

func TestABodyThatStallsIsDropped(t *testing.T) {
	e2b.ShortenTimeouts(t)
	f := newFixture(t, nil)
	b := f.create(aliceKey, "")
	credentials := fmt.Sprintf("X-Api-Key: %s\r\nE2b-Sandbox-Id: %s\r\nX-Access-Token: %s\r\n", aliceKey, b.ID, b.Access)
	sendPart := func(path string) net.Conn {
		return f.send("POST " + path + " HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n" + credentials +
			"Content-Length: 10\r\n\r\n{")
	}
	for conn, want := range map[net.Conn]string{
		sendPart("/volumes"): "has come for a minute", sendPart("/files?path=/file"): "has come for a minute",
		sendPart("/filesystem.Filesystem/Stat"): "HTTP/1.1", sendPart("/unread"): "HTTP/1.1 501",
	} {
		text, err := io.ReadAll(conn)
		require.NoError(t, err)
		assert.Contains(t, string(text), want)
	}
	b.call("GET /files?path=/file", "").must(t, http.StatusNotFound)
}

func TestWrongSignaturesCostOthersNothing(t *testing.T) {
	f := newFixture(t, func(o *e2b.Options) { o.Limits.Requests = 10 })
	b := f.create(aliceKey, "")
	b.call("POST /files?path=/file", "signed").must(t, http.StatusOK)
	for range 30 {
		f.ask("GET /files?path=/file&signature=v1_wrong", "").must(t, http.StatusUnauthorized)
	}
	sum := sha256.Sum256([]byte("/file:read::" + b.Access))
	assert.Equal(t, "signed",
		f.ask("GET /files?path=/file&signature=v1_"+url.QueryEscape(base64.RawStdEncoding.EncodeToString(sum[:])), "").text)
}

func TestAGuestsLongNamesAreNotRepeated(t *testing.T) {
	f := newFixture(t, nil)
	b := f.create(aliceKey, "")
	require.NoError(t, f.only("a").Files().
		Write(t.Context(), "/etc/group", strings.NewReader(strings.Repeat("<", 60_000)+":x:0:\n"), 0))
	assert.Contains(t, b.call("POST /filesystem.Filesystem/ListDir", `{"path": "/etc"}`).text, `"group":"0"`)
}

func TestConcurrentForksKeepToTheLimit(t *testing.T) {
	f := newFixture(t, func(o *e2b.Options) { o.Limits.Sandboxes = 4 })
	parents, statuses := []box{f.create(aliceKey, ""), f.create(aliceKey, "")}, make([]int, 2)
	var forking sync.WaitGroup
	for i, b := range parents {
		forking.Go(func() { statuses[i] = f.as(aliceKey, "POST /sandboxes/"+b.ID+"/fork", `{"count": 2}`).status })
	}
	forking.Wait()
	assert.ElementsMatch(t, []int{http.StatusCreated, http.StatusTooManyRequests}, statuses)
}
